from keblm_ray.report.tables import comparison_table, findings
from keblm_ray.runs.results import Comparison, Gain, TaskScore


def gain(mean):
    return Gain(mean=mean, low=mean - 0.02, high=mean + 0.02, p=0.5)


def score(task, change, over_tfidf=0.1, metric="unseen_top1"):
    figures = {"count": 9, "tfidf": 0.5 - over_tfidf, "baseline": 0.5 - change, "model": 0.5}
    gains = {"gain": gain(change), "gain_over_tfidf": gain(over_tfidf)}
    return TaskScore(task=task, metric=metric, adapters={}, **figures, **gains)


def told(*scores):
    comparison = Comparison(models=["m"], baseline=None, split="dev", scores=scores)
    return [each.sentence for each in findings(comparison)], comparison_table(comparison).rows


def test_losses_come_first_whatever_the_order_of_the_tasks():
    sentences, _ = told(score("a", 0.3), score("b", 0.03, over_tfidf=-0.05), score("c", -0.03))
    assert sentences[:3] == [
        "The model is worse than its backbone on c (-3.0).",
        "The model is worse than TF-IDF on b (-5.0).",
        "The model is better than its backbone on a (+30.0) and b (+3.0).",
    ]


def test_a_loss_on_all_mentions_is_told_beside_a_gain_on_the_unseen():
    sentences, _ = told(score("a", 0.3), score("a", -0.03, metric="top1"))
    assert sentences[0] == "The model is worse than its backbone on a's top1 (-3.0)."


def test_a_gain_within_noise_is_not_called_a_gain():
    sentences, [row] = told(score("a", 0.015, over_tfidf=0.01))
    assert "better" not in " ".join([*sentences, *row])
    assert row[-3:] == ["+1.5", "-0.5 to +3.5", "within noise"]
