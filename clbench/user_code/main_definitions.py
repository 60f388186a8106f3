"""Turns a class or function of `__main__`, such as one from a notebook cell, into a module that any process can import.

A notebook has no source file, and its globals hold state from cells that no longer exist. So the module holds the
live object, serialized by cloudpickle with the globals that it reads.
"""

import base64
import hashlib
import io
import pickle
import re
import sys
from argparse import Namespace
from collections.abc import Iterable
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from clbench.errors import UserError, make_unknown_name_error
from clbench.user_code.definition_picklers import DefinitionPickler, FingerprintPickler, is_main_definition
from clbench.user_code.source_files import is_framework
from clbench.utils.processes import call_in_child

_MODULE_NAME = re.compile(r"\w+(\.\w+)*")
#: In a benchmark's or a backbone's file, these declare settings. In a notebook they may be unrelated variables.
_DECLARATION_NAMES = ("DEFAULTS", "FULL_FINE_TUNING")
#: Stored runs hold modules made from this template, so `restore_definitions` must keep its name and its arguments.
#: The pickle is the docstring, which a file's digest ignores: two pickles of one definition differ in their bytes.
_MODULE_TEMPLATE = '''\
"""{payload}"""

from clbench.user_code.main_definitions import restore_definitions

FINGERPRINT = "{fingerprint}"


def declare_imports():
{imports}


{name} = restore_definitions(globals(), python_version={python_version})
'''

#: The globals that the restored functions of one run share, by the run's importer.
_globals_by_importer: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def serialize_definitions(names: Iterable[str]) -> dict[str, bytes]:
    """Returns the source of a module for each of these attributes of `__main__`."""
    # In the process that pickled a class, cloudpickle would later unpickle it by overwriting the live class.
    return call_in_child(lambda: {name: _make_module_source(name) for name in names})


def restore_definitions(namespace: dict[str, Any], python_version: tuple[int, int]) -> Any:
    """Returns the object in a generated module, whose globals are `namespace`, and binds its dependencies there."""
    if sys.version_info[:2] != python_version:
        raise UserError(
            "This code was defined in a notebook or script, and is stored as bytecode of Python {}.{}. "
            "Load it with that version.".format(*python_version)
        )
    shared_globals = _globals_by_importer.setdefault(namespace["__loader__"], {"__name__": "__main__"})

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, persistent_id: Any) -> dict[str, Any]:
            return shared_globals

    payload = io.BytesIO(base64.b64decode(namespace["__doc__"]))
    target, annotation_globals, used_globals, definitions = Unpickler(payload).load()
    shared_globals.update(used_globals)
    namespace.update(annotation_globals)
    for definition in definitions:
        # Checkpoints find a class or a function by its module and its name.
        definition.__module__ = namespace["__name__"]
        namespace.setdefault(definition.__name__, definition)
    # `ModuleState` inspects only the module's attributes.
    namespace["notebook_globals"] = Namespace()
    namespace["notebook_globals"].__dict__ = shared_globals
    return target


def _make_module_source(name: str) -> bytes:
    main_globals = vars(sys.modules["__main__"])
    _validate_definition(name, main_globals)
    fingerprint_buffer, payload = io.BytesIO(), io.BytesIO()
    pickler = FingerprintPickler(fingerprint_buffer)
    try:
        pickler.dump(main_globals[name])
        annotation_globals = _find_annotation_globals(pickler.definitions, main_globals)
        pickler.dump(annotation_globals)
        # cloudpickle omits the globals that only the body of a nested class reads.
        DefinitionPickler(payload).dump(
            (main_globals[name], annotation_globals, pickler.used_globals, pickler.definitions)
        )
    except (pickle.PicklingError, RuntimeError, TypeError) as error:
        raise UserError(
            f"__main__:{name} or a global that it reads cannot be pickled for the run's process: {error}. "
            "Create that object in a method of the plugin."
        ) from None
    modules = [module for module in pickler.modules if _MODULE_NAME.fullmatch(module) and not is_framework(module)]
    return _MODULE_TEMPLATE.format(
        payload=base64.b64encode(payload.getvalue()).decode(),
        fingerprint=hashlib.sha256(fingerprint_buffer.getvalue()).hexdigest(),
        imports="\n".join(f"    import {module}" for module in ["clbench", *sorted(modules)]),
        name=name,
        python_version=sys.version_info[:2],
    ).encode()


def _validate_definition(name: str, main_globals: dict[str, Any]) -> None:
    if name not in main_globals:
        defined = [key for key, value in main_globals.items() if is_main_definition(value)]
        raise make_unknown_name_error("name in __main__,", name, defined)
    for declaration in _DECLARATION_NAMES:
        if declaration in main_globals and isinstance(main_globals[name], FunctionType):
            raise UserError(
                f"__main__.{declaration} would not be applied to __main__:{name}. Pass those settings in `set` and "
                f"rename {declaration}, or move both to a file."
            )


def _find_annotation_globals(definitions: list[Any], main_globals: dict[str, Any]) -> dict[str, Any]:
    """Returns the globals that the quoted annotations of dataclass fields name, by which options are validated."""
    names = set()
    for definition in definitions:
        for field in vars(definition).get("__dataclass_fields__", {}).values():
            if isinstance(field.type, str):
                names.update(re.findall(r"\w+", field.type))
    return {name: main_globals[name] for name in sorted(names & main_globals.keys())}
