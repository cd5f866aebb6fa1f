"""Rows that a function of the user's gives."""

import pytest

from ramet import ConfigError

ROWS = """
    def training():
        for index in range(6):
            yield {"prompt": f"Row {index}"}

    def validation():
        return [{"prompt": "Row 2"}, {"prompt": "Held out"}]

    def interrupted():
        yield {"prompt": "Row"}
        raise KeyError("word")

    def faulty():
        return [{"prompt": "Row"}, {"answer": "1"}]

    def nothing():
        pass
"""


def test_generated_rows_are_trained_on_and_kept_apart_from_validation(project):
    project.score_in_process()
    project.write("rows.py", ROWS)
    project.configure(
        data={"train": {"generator": "rows.py:training"}, "validation": {"generator": "rows.py:validation"}}
    )
    run = project.train("grpo.max_num_steps=1")
    assert len(run.rollouts("validation")) == 2
    assert sorted(line["row_index"] for line in project.train().ledger()) == [0, 1, 3, 4, 5]
    project.write("rows.py", ROWS.replace("range(6)", "range(1, 7)"))
    with pytest.raises(ConfigError, match="the checksum of the rows changed"):
        project.train("grpo={max_num_steps: 3, max_num_epochs: 2}")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("interrupted", "rows.py:interrupted failed on line 11: KeyError"),
        ("faulty", "rows.py:faulty, item 2: "),
        ("nothing", "'NoneType' object is not iterable"),
        ("trainig", "the nearest name is training"),
    ],
)
def test_a_fault_names_the_function(project, name, message):
    project.write("rows.py", ROWS)
    project.configure(data={"train": {"generator": f"rows.py:{name}"}})
    with pytest.raises(ConfigError, match=message):
        project.train()
