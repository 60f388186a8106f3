"""Tests the prompt learners against closed-form values and reference loops."""

import copy
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import clbench
import clbench_methods
from clbench.backbones import captions
from clbench.models.inputs import Batch
from clbench.models.pretrained.loader import load
from clbench.models.prompts import TowerSize
from clbench.planning.method import parse_method
from clbench.settings import Settings
from clbench.testing import check_plugin
from clbench_benchmarks import scenes, shapes
from clbench_methods._prompting import sample_orthonormal_rows
from clbench_methods.coda_prompt import CodaPrompt, ComponentPrompter
from clbench_methods.dualprompt import DualPrompt, DualPrompter
from clbench_methods.l2p import PromptPool
from hf_models import write_model
from support import Trainer, make_labels, make_random_batch, make_small_blip

METHODS = ["coop", "l2p", "dualprompt", "coda-prompt"]
#: The small models have 40 positions.
SHORT_PROMPTS = {"l2p.length": 2, "coop.length": 3}


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {kind: write_model(kind, root / kind) for kind in ("clip", "siglip", "bert")}


@pytest.fixture(scope="module")
def make_backbone(model_directories):
    models = {kind: load(str(model_directories[kind]), Settings()) for kind in ("clip", "siglip")}
    models["bert"] = captions.load(Settings(checkpoint=model_directories["bert"]))
    models["blip"] = make_small_blip()
    return lambda kind: copy.deepcopy(models[kind]).eval()


def to_tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def compute_cosine(first, second):
    first, second = first.detach().numpy(), second.detach().numpy()
    return float(first @ second / math.sqrt((first @ first) * (second @ second)))


def compute_image_queries(model, batch):
    """Returns the class tokens of a BLIP that has no prompts."""
    return model.encode(batch.images).hidden_states[:, 0]


def test_coop_initialized_from_words_equals_prepending_those_words(make_backbone):
    plain = make_backbone("clip")
    trainer = Trainer("coop", make_backbone("clip"), {"coop.words": "a photo"}).start_stage(0)
    images = make_random_batch(plain, 0, image_count=1).images
    batch = Batch(images, *plain.tokenizer([["red cat", "dog"]]))
    expected = plain(Batch(images, *plain.tokenizer([["a photo red cat", "a photo dog"]])))

    (step,) = trainer.train([batch])
    torch.testing.assert_close(step["logits"], expected.detach())
    assert step["loss"] == pytest.approx(F.cross_entropy(expected, make_labels(batch)).item(), rel=1e-5)
    assert set(step["gradients"]) == {"prompters.text.tokens", "head.change"}


def test_coop_updates_scale_with_the_token_embeddings(make_backbone):
    update_sizes = []
    for factor in (1, 20):
        model = make_backbone("clip")
        model.text_model.embeddings.token_embedding.weight.data *= factor
        trainer = Trainer("coop", model, {"weight_decay": 0}).start_stage(0)
        before = model.prompters["text"](None).tokens.detach()
        trainer.train([make_random_batch(model, 0)])
        update_sizes.append((model.prompters["text"](None).tokens - before).abs().max().item())
    assert update_sizes[1] == pytest.approx(20 * update_sizes[0], rel=1e-3)


def test_l2p_selects_the_nearest_keys_per_sample():
    pool = PromptPool(pool=3, top=2, length=2, hidden_size=2)
    pool.keys.data = to_tensor([[2, 0], [0, 5], [-3, 4]])
    pool.tokens.data = to_tensor([[[1, 2], [3, 4]], [[5, 6], [7, 8]], [[9, 10], [11, 12]]])
    # The cosines are 0.8, 0.6 and 0, and then -0.6, 0.8 and 1.
    prompts = pool(to_tensor([[4, 3], [-6, 8]]))
    assert prompts.tokens.tolist() == [[[1, 2], [3, 4], [5, 6], [7, 8]], [[9, 10], [11, 12], [5, 6], [7, 8]]]
    assert prompts.loss.tolist() == pytest.approx([0.2 + 0.4, 0 + 0.2])


def test_l2p_loss_is_the_distance_from_selected_keys_to_frozen_queries():
    trainer = Trainer("l2p", make_small_blip(), {"l2p.towers": "image", "l2p.pull": 0.5, "l2p.top": 3}).start_stage(0)
    batch = make_random_batch(trainer.backbone, 0)
    keys = trainer.backbone.prompters["image"].keys
    distances = []
    for query in compute_image_queries(make_small_blip(), batch):
        nearest = sorted(1 - compute_cosine(query, key) for key in keys)[:3]
        distances.append(sum(nearest))

    (step,) = trainer.train([batch])
    assert step["l2p"] == pytest.approx(0.5 * np.mean(distances), rel=1e-5)
    assert step["loss"] == pytest.approx(step["matching"] + step["l2p"])


def test_dualprompt_trains_the_current_expert_and_tests_with_the_nearest():
    prompter = DualPrompter(general=to_tensor([[[[1, 1]], [[2, 2]]]]), expert=to_tensor([[[[[3, 3]], [[4, 4]]]]]))
    prompter.keys.current.data = to_tensor([[2, 0]])
    DualPrompt().start_next_task(prompter)
    assert prompter.experts.current.flatten().tolist() == [3, 3, 4, 4]
    prompter.keys.current.data = to_tensor([[0, 3]])
    prompter.experts.current.data += 2
    queries = to_tensor([[4, 3], [3, 4]])

    def get_first_elements(prompts):
        return {layer: [part[:, 0, 0].tolist() for part in pair] for layer, pair in prompts.prefixes.items()}

    in_training = prompter.train()(queries)
    assert get_first_elements(in_training) == {0: [[1], [2]], 1: [[5], [6]]}
    assert in_training.loss.tolist() == pytest.approx([1 - 0.6, 1 - 0.8])
    by_key = {0: [[1], [2]], 1: [[3, 5], [4, 6]]}
    assert get_first_elements(prompter.eval()(queries)) == by_key
    teacher_with_dropout = prompter.train().requires_grad_(False)
    assert get_first_elements(teacher_with_dropout(queries)) == by_key


def test_dualprompt_loss_is_the_distance_from_the_current_key_to_frozen_queries():
    values = {"dualprompt.towers": "image", "dualprompt.pull": 2}
    trainer = Trainer("dualprompt", make_small_blip(), values).start_stage(0).start_stage(1)
    batch = make_random_batch(trainer.backbone, 0)
    (key,) = trainer.backbone.prompters["image"].keys.current
    distances = [1 - compute_cosine(query, key) for query in compute_image_queries(make_small_blip(), batch)]
    (step,) = trainer.train([batch])
    assert step["dualprompt"] == pytest.approx(2 * np.mean(distances), rel=1e-5)


@pytest.mark.parametrize(("layers", "general", "prompted"), [(12, 2, 5), (4, 2, 4), (2, 1, 2), (1, 0, 1)])
def test_the_prefixes_fit_a_shallow_encoder(layers, general, prompted):
    size = TowerSize(16, layers)
    dual = DualPrompt().make_prompter(size)
    assert len(dual.general) == general
    for prompter in (dual, CodaPrompt().make_prompter(size)):
        assert list(prompter(torch.ones(1, 16)).prefixes) == list(range(prompted))


def test_coda_prompt_weighs_the_components_of_all_tasks_by_attended_cosines():
    prompter = ComponentPrompter(count=1, layer_count=1, length=1, hidden_size=2)
    for rows, earlier, current in [
        (prompter.attention, [1, 1], [4, 1]),
        (prompter.keys, [2, 0], [0, -1]),
        (prompter.prompts, [1, 0, 0, 2], [0, 1, 1, 0]),
    ]:
        rows.earlier = to_tensor([[earlier]])
        rows.current.data = to_tensor([[current]])
    # The attended queries are (3, 16) and (12, 16), so the weights are 3 / sqrt(265) and -0.8.
    prompts = prompter(to_tensor([[3, 16]]))
    keys, values = prompts.prefixes[0]
    first = 3 / math.sqrt(265)
    assert keys.flatten().tolist() == pytest.approx([first, -0.8])
    assert values.flatten().tolist() == pytest.approx([-0.8, 2 * first])
    # M M^T - I has the entries 1, 5, 5, 16 for the attention, 3, 0, 0, 0 for the keys, and 4, 0, 0, 1 for the prompts.
    assert prompts.loss.item() == pytest.approx((307 + 9 + 17) / 4)


def test_coda_prompt_has_separate_components_per_layer():
    torch.manual_seed(0)
    prompter = ComponentPrompter(count=3, layer_count=2, length=2, hidden_size=4)
    queries = torch.randn(2, 4)
    for layer, (keys, values) in prompter(queries).prefixes.items():
        for sample, query in enumerate(queries):
            expected = torch.zeros(16)
            for component in range(3):
                index = (component, layer)
                weight = compute_cosine(query * prompter.attention.current[index], prompter.keys.current[index])
                expected += weight * prompter.prompts.current[index]
            torch.testing.assert_close(torch.cat([keys[sample], values[sample]]).flatten(), expected)


@pytest.mark.parametrize("weight", [0, 0.1])
def test_coda_prompt_adds_its_penalty_only_with_a_weight(weight):
    values = {"coda-prompt.orthogonality": weight, "coda-prompt.components": 4}
    trainer = Trainer("coda-prompt", make_small_blip(), values).start_stage(0)
    trainer.backbone.prompters["text"].keys.current.data *= 2
    (step,) = trainer.train([make_random_batch(trainer.backbone, 0)])
    # In each of two layers, four of the 16 entries are off by 3.
    assert step.get("coda-prompt", 0) == pytest.approx(weight * 2 * 4 * 9 / 16, rel=1e-5)


@pytest.mark.parametrize(("earlier_count", "orthogonal_count"), [(3, 3), (9, 4)])
def test_new_components_are_orthonormal_to_the_latest_that_fit(earlier_count, orthogonal_count):
    torch.manual_seed(0)
    earlier = torch.randn(earlier_count, 2, 6)
    rows = sample_orthonormal_rows(2, 2, 6, earlier)
    for layer in range(2):
        torch.testing.assert_close(rows[:, layer] @ rows[:, layer].T, torch.eye(2))
        torch.testing.assert_close(
            rows[:, layer] @ earlier[-orthogonal_count:, layer].T, torch.zeros(2, orthogonal_count)
        )


@pytest.mark.parametrize("method", ["dualprompt", "coda-prompt"])
def test_earlier_prompts_stay_frozen_under_weight_decay(method):
    trainer = Trainer(method, make_small_blip(), {"lr": 0.02, "weight_decay": 0.5})
    batch = make_random_batch(trainer.backbone, 0)
    (first_task,) = trainer.start_stage(0).train([batch])
    trainer.start_stage(1).train([batch])
    trainer.start_stage(2).train([batch])
    final_weights = trainer.learner.final_weights()
    expanding_names = [name for name in first_task["weights"] if name.endswith(".current")]
    assert expanding_names
    for name in expanding_names:
        first, _ = final_weights[name.replace(".current", ".earlier")].chunk(2)
        assert torch.equal(first, first_task["weights"][name])
        assert not torch.equal(first, final_weights[name])


@pytest.mark.parametrize("kind", ["blip", "clip", "siglip", "bert"])
@pytest.mark.parametrize("method", METHODS)
def test_with_antidote_the_backbone_stays_frozen_and_scores_are_batch_independent(method, kind, make_backbone):
    values = SHORT_PROMPTS | {"lr": 0.003, "recompute": True, f"{method}.towers": "both"}
    trainer = Trainer(f"{method}+antidote", make_backbone(kind), values)
    before = copy.deepcopy(trainer.backbone.state_dict())
    images = make_random_batch(make_small_blip(), 0).images
    tokens, mask = trainer.backbone.tokenizer([["red cross", "large"], ["blue", "small square"], ["solid", "circle"]])
    batch = Batch(images, tokens, mask)
    trainer.start_stage(0).train([batch])
    steps = trainer.start_stage(1).train([batch, batch], [batch, batch])
    assert steps[-1]["antidote"] > 0

    model = trainer.learner.snapshot()
    after = model.state_dict()
    assert all(torch.equal(after[name], value) for name, value in before.items() if not name.startswith("head."))
    unbatched_logits = []
    for image in range(3):
        for caption in range(2):
            pair = (slice(image, image + 1), slice(caption, caption + 1))
            unbatched_logits.append(model(Batch(images[image : image + 1], tokens[pair], mask[pair])))
    torch.testing.assert_close(model(batch), torch.cat(unbatched_logits), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "towers"), [("clip", ["image"]), ("blip", ["image", "text"]), ("bert", ["text"])])
def test_default_towers_depend_on_the_backbone(kind, towers, make_backbone):
    assert list(Trainer("l2p", make_backbone(kind)).start_stage(0).backbone.prompters) == towers


@pytest.mark.parametrize(
    ("method", "values", "reason"),
    [
        ("l2p", {"l2p.towers": "image"}, "no image encoder to prompt. Unset l2p.towers"),
        ("dualprompt", {"dualprompt.towers": "image"}, "no image encoder to prompt"),
        ("coda-prompt", {"coda-prompt.towers": "image"}, "no image encoder to prompt"),
        ("coda-prompt", {"coda-prompt.components": 13}, "only 12 keys can be orthogonal"),
        ("coop", {"coop.words": " "}, "has no tokens"),
    ],
)
def test_incompatible_options_are_rejected_with_a_reason(method, values, reason, make_backbone):
    assert reason in parse_method(method).find_compatibility_error(values, make_backbone("bert"))


@pytest.mark.parametrize("method", METHODS)
def test_a_backbone_without_prompts_is_rejected(method):
    model = make_small_blip()
    model.tower_sizes = dict
    assert "does not support prompts" in parse_method(method).find_compatibility_error({}, model)


@pytest.mark.parametrize("method", METHODS)
def test_check_plugin_passes_on_classification(method, model_directories):
    """tests/training/test_plugins.py runs the same check on `scenes`."""
    check_plugin(
        method, benchmark="shapes", backbone=model_directories["clip"], set={"epochs": 1, "max_train": 8, "max_eval": 2}
    )


@pytest.mark.parametrize("method", METHODS)
def test_load_run_reproduces_the_final_triplet_scores(method, quick_run, tmp_path):
    runs = quick_run(method, set={"epochs": 1, "max_train": 16, "max_eval": 3})
    run_directory = tmp_path / "out" / runs.run[0]
    last = (
        pd.read_csv(run_directory / "scores.csv")
        .query("after_task == 3")
        .merge(pd.read_csv(run_directory / "triplets.csv"))
    )
    predictor = clbench.load_run(run_directory)
    assert len(last) == 9
    for row in last.itertuples():
        scores = predictor.score(scenes.load().images.open(row.image), [row.positive, row.negative])
        assert scores.log_odds.tolist() == pytest.approx([row.positive_score, row.negative_score], abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_load_run_reproduces_the_final_class_margins(method, quick_run, model_directories, tmp_path):
    values = {"epochs": 1, "max_train": 8, "max_eval": 3, "tasks": "state,size", "lr": 0.05}
    runs = quick_run(method, benchmark="shapes", backbone=str(model_directories["siglip"]), set=values)
    run_directory = tmp_path / "out" / runs.run[0]
    last = (
        pd.read_csv(run_directory / "scores.csv")
        .query("after_task == 2")
        .merge(pd.read_csv(run_directory / "samples.csv"))
    )
    predictor = clbench.load_run(run_directory)
    assert len(last) == 6
    for row in last.itertuples():
        table = predictor.classify(shapes.load().images.open(row.image), task=["state", "size"][row.task - 1])
        scores = table.set_index("label").score
        assert scores[row.label] - scores.drop(row.label).max() == pytest.approx(row.margin, abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_method_file_fits_in_80_lines(method):
    path = Path(clbench_methods.__file__).with_name(f"{method.replace('-', '_')}.py")
    assert len(path.read_text().splitlines()) <= 80
