import pytest

from coldrank.errors import SpecError
from coldrank.spec import Spec, load_spec

DATA = "data: {train: a.csv, label: y, user_id: u, item_id: i, ignore: [seen]}\n"


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "spec.yaml").write_bytes(text.encode(encoding))
    return load_spec(tmp_path / "spec.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_stay_text_and_settings_become_numbers(tmp_path, encoding):
    text = "features:\r\n  user: {on: category, 007: number, é: list}\r\n  cross:\r\ntrain: {learning_rate: 1e-3}"
    spec = load(tmp_path, DATA + text, encoding)
    assert list(spec.features.user) == ["on", "007", "é"]
    assert spec.train.learning_rate == 0.001
    assert Spec.model_validate_json(spec.model_dump_json()) == spec


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("features: {}", "at least one"),
        ("features: {user: {a: categorical}}", r"features\.user\.a.*category, number, .* or vector.*'categorical'"),
        ("features: {cross: {c: {mach: [u, i]}}}", r"features\.cross\.c.*combine, match, counter.*mach"),
        ("features: {user: {a: }}", "expected category, number, .* or vector"),
        ("features: {user: {a: number, a: list}}", "'a' is repeated"),
        ("features: {user: {a: number}, item: {a: number}}", "named twice"),
        ("features: {context: {y: number}}", "learns to predict"),
        ("features: {context: {seen: number}}", r"data\.ignore"),
        ("features: {item: {u: category}}", "user id"),
        ("features: {cross: {a: number}}", "plain column"),
        ("features: {user: {age: number}, cross: {c: {combine: [agee, i]}}}", "did you mean 'age'"),
        ("features: {user: {age: number}, cross: {c: {match: [age, i]}}}", "is a number"),
        ("features: {cross: {c: {counter: [i]}}}", r"needs data\.time"),
        ("features: {user: {c: {combine: [u, i]}}}", r"belongs under features\.cross"),
        ("features: {user: {a: {kind: number, max_length: 3}}}", "does not apply"),
        ("features: {user: {a: number}}\nmodel: {hiden: [8]}", r"model\.hiden: unknown key"),
        ("features: {user: {a: number}}\nversion: 2", "version 1, not 2"),
        ("features: [", "not valid YAML"),
        ("features: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, says):
    with pytest.raises(SpecError, match=says):
        load(tmp_path, DATA + text)
