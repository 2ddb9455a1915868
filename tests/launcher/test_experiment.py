import csv
import json
from statistics import fmean, stdev

import pytest
from support import REPOSITORY, tiny

from difffl import Mistake
from difffl.launcher.experiment.plan import read_experiment
from difffl.launcher.experiment.summary import higher_is_better, students_t, summarise

TWO = {"together": {}, "alone": {"algorithm": {"strategy": "individual"}}}


def write(site, variants, **rest):
    site.write(tiny(3, epochs=4))
    site.write({"base": "net.json", "variants": variants, "seeds": 2} | rest, "study.json")


def start(site, *words):
    return site.start("difffl", "experiment", "study.json", *words)


def folder(variant, seed):
    return f"runs/study/variants/{variant}/seed-{seed}"


def sheet(site, name):
    with (site / f"runs/study/report/{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_the_table_is_that_of_real_launches_and_a_diverging_variant_stops_nothing(site):
    write(site, {"together": {}, "=wild": {"training.step_size": 1e30}} | TWO, seeds=[3, 7, 8], target="alone")
    ended = start(site).wait()
    assert "[2/9] =wild, seed 3: diverged" in ended.stderr
    assert "3 diverged" in ended.stdout
    site.launch("--seed", 7)
    assert site.models() == site.models(folder("together", 7))

    together, wild, alone = sheet(site, "summary")
    results = {name: [site.result(folder(name, seed)) for seed in (3, 7, 8)] for name in TWO}
    finals = {name: [result["accuracy"] for result in each] for name, each in results.items()}
    leads = [one - other for one, other in zip(finals["alone"], finals["together"], strict=True)]
    assert float(together["final"]) == pytest.approx(fmean(finals["together"]))
    assert float(together["margin"]) == pytest.approx(4.303 * stdev(finals["together"]) / 3**0.5, rel=1e-3)
    assert float(alone["difference"]) == pytest.approx(fmean(leads))
    assert float(alone["difference_margin"]) == pytest.approx(4.303 * stdev(leads) / 3**0.5, rel=1e-3)
    assert (wild["variant"], wild["runs"], wild["final"]) == ("'=wild", "0", "")
    curve = [fmean(result["epochs"][at]["accuracy"] for result in results["together"]) for at in range(4)]
    at = next(at for at, mean in enumerate(curve) if mean >= fmean(finals["alone"]))
    sent = [site.metrics(id, folder("together", seed))[at]["bytes_sent"] for id in "123" for seed in (3, 7, 8)]
    assert int(together["rounds_to_target"]) == 2 * (at + 1)
    assert float(together["bytes_to_target"]) == pytest.approx(fmean(sent))
    assert (site / "runs/study/report.html").read_text().count("data:image/png") >= 2
    assert "9 of 9 runs are done" in start(site).wait().stderr


@pytest.mark.slow
def test_it_continues_where_it_stopped_and_with_more_epochs(site):
    write(site, TWO)
    site.hold(1, 5)
    stopped = start(site)
    site.reaches(1, 5)
    stopped.press_ctrl_c()
    site.release(1, 5)
    assert "the same command continues" in stopped.wait(130).stderr
    site.forget_rounds()
    start(site).wait()
    assert site.rounds_begun(1).count(1) == 3
    assert not list((site / "runs").rglob("checkpoint*"))
    start(site, "--set", "training.epochs=5").wait()
    site.launch("--set", "training.epochs=5")
    assert site.models() == site.models(folder("together", 0))
    sent = [[line["bytes_sent"] for line in site.metrics(1, out)] for out in ("run", folder("together", 0))]
    assert sent[1] == pytest.approx(sent[0], rel=0.2)
    assert "Rename the variant, or delete" in start(site, "--set", "training.step_size=0.2").wait(2).stderr


@pytest.mark.slow
def test_with_one_seed_all_variants_get_the_same_shards_and_first_model(site):
    base = {"nodes": [1, 2, 3], "edges": [[1, 2], [2, 3]], "data": {"skewed": [2], "samples": 20}}
    still = {"training": {"epochs": 1, "rounds_per_epoch": 1, "step_size": 0}}
    write(site, TWO | {"pooled": {"algorithm.strategy": "centralized"}}, base=base, settings=still)
    start(site).wait()
    classes = [[site.record(2, folder(name, seed))["classes"] for name in TWO] for seed in (0, 1)]
    assert classes[0][0] == classes[0][1] != classes[1][0] == classes[1][1]
    losses = [[site.result(folder(name, seed))["loss"] for name in (*TWO, "pooled")] for seed in (0, 1)]
    assert losses[0] == pytest.approx([losses[0][0]] * 3, rel=1e-5)
    assert losses[0] != pytest.approx(losses[1], rel=1e-5)


def test_a_liar_is_left_out_of_the_score_and_a_missing_target_is_explained(site):
    (site / "lies.py").write_text("def truth(true):\n    return true\n")
    lying = {"algorithm": {"liars": [3], "lie": "lies.py:truth"}}
    write(site, {"wild": {"training.step_size": 1e30}, "lying": lying}, seeds=1, target="wild")
    ended = start(site).wait()
    nodes = site.result(folder("lying", 0))["nodes"]
    honest = f"{fmean(nodes[id]['accuracy'] for id in '12'):.2%}"
    assert honest in ended.stdout
    assert honest in ended.stderr
    assert 'There is no target, since no run of "wild"' in ended.stdout


@pytest.mark.slow
def test_a_run_that_fails_is_recorded_and_tried_again(site):
    write(site, {"broken": {"training.schedule": "flaky.py:script"}, "fine": {}}, seeds=1)
    (site / "flaky.py").write_text("def script(round, rounds):\n    return float(open('factor').read())\n")
    assert "FileNotFoundError" in start(site).wait(1).stderr
    assert [row["status"] for row in sheet(site, "runs")] == ["failed", "finished"]
    assert "FileNotFoundError" in (site / "runs/study/report.html").read_text()
    (site / "factor").write_text("1")
    assert "1 of 2 runs are done" in start(site).wait().stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 3}, 'seed: unknown key; did you mean "seeds"'),
        ({"seeds": 0}, "seeds: expected a list of seeds, or their count"),
        ({"seeds": [1, 2, 1]}, "seeds: 1 is given twice"),
        ({"variants": {}}, "variants: the object is empty"),
        ({"variants": {"a/b": {}}}, 'variants: the name "a/b" cannot name a folder'),
        ({"variants": {"a": {}, "A": {}}}, "would share a folder"),
        ({"variants": {"a": {"seed": 1}}}, 'variant "a": seed: all variants share'),
        ({"variants": {"a": {"training": {"epoch": 1}}}}, 'variant "a": training.epoch: unknown key; did you mean'),
        ({"variants": {"a": {"model": "absent.py:model"}}}, "model: no file"),
        ({"settings": {"training.epochs": 0}}, "settings: training.epochs: must be"),
        (
            {"settings": {"algorithm.weights": "constant"}, "variants": {"c": {"algorithm.strategy": "corrected"}}},
            'settings: algorithm.weights: .* .in variant "c"',
        ),
        ({"target": 90}, "write 90% as 0.9"),
        ({"target": "togther"}, 'did you mean "together"'),
        ({"base": "absent.json"}, "absent.json: No such file"),
        ({"nodes": [1]}, "expected an experiment"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(site, changes, message):
    write(site, **{"variants": TWO} | changes)
    with pytest.raises(Mistake, match=message):
        read_experiment(site / "study.json", site / "out", {})


@pytest.mark.parametrize(("seeds", "target", "read"), [(3.0, "0.5", 0.5), ("3", " Alone", "alone"), (3, 1, 1)])
def test_values_as_people_type_them(site, seeds, target, read):
    write(site, TWO, seeds=seeds, target=target)
    experiment = read_experiment(site / "study.json", site / "out", {})
    assert (experiment.seeds, experiment.target) == ((0, 1, 2), read)


def test_a_folder_of_other_files_is_refused(site):
    write(site, TWO)
    assert "is not empty" in start(site, "--out", ".").wait(2).stderr


def test_students_t():
    assert [round(students_t(freedom), 3) for freedom in (1, 4, 9, 999)] == [12.706, 2.776, 2.262, 1.962]


@pytest.mark.parametrize("file", sorted(REPOSITORY.glob("experiments/*/*.json")), ids=lambda file: file.stem)
def test_the_shipped_experiments_are_valid(file, tmp_path):
    experiment = read_experiment(file, tmp_path, {})
    document = json.loads(file.read_text())
    assert len(list(experiment.trials())) == len(document["variants"]) * (10 if file.parent.name == "paper" else 5)


METRICS = """
def miss(output, target):
    return (output.argmax(1) != target).float().mean()
def hit(output, target):
    return 1 - miss(output, target)
hit.higher_is_better = True
"""


def test_the_users_metric_is_the_score_and_its_direction_is_never_guessed(site):
    (site / "scores.py").write_text(METRICS)
    settings = {"training.metrics": ["scores.py:miss", "scores.py:hit"]}
    write(site, {"only": {}}, settings=settings, seeds=1, target="only")
    ended = start(site).wait()
    assert "final miss" in ended.stdout
    assert "it is not known which way miss improves" in ended.stdout
    epochs = site.result(folder("only", 0))["epochs"]
    assert float(sheet(site, "summary")[0]["final"]) == pytest.approx(epochs[-1]["metrics"]["miss"])

    def reached(**keys):
        write(site, {"only": {}}, settings=settings, seeds=1, **keys)
        summary = summarise(read_experiment(site / "study.json", site / "runs/study", {}))
        return summary.score, summary.first_at_target(summary.variants[0].curve).epoch

    assert epochs[0]["accuracy"] < epochs[1]["accuracy"] < epochs[2]["accuracy"]
    between = (epochs[1]["accuracy"] + epochs[2]["accuracy"]) / 2
    assert reached(target=between) == ("accuracy", 3)
    assert reached(target=between, score="hit") == ("hit", 3)
    assert reached(target=1 - between, score="miss", better="lower") == ("miss", 3)
    with pytest.raises(Mistake, match='score: a run has no "mis"; did you mean "miss"'):
        reached(score="mis")


@pytest.mark.slow
def test_a_torchmetrics_metric_says_which_way_is_better():
    import torchmetrics

    made = (torchmetrics.R2Score, torchmetrics.MeanSquaredError(), torchmetrics.AUROC("binary"))
    assert [higher_is_better(each) for each in made] == [True, False, True]
