from click.testing import CliRunner

from conformance.bench import attention_counts
from conformance.cli import main


def test_a_tile_on_the_diagonal_counts_whole_and_a_larger_share_is_a_miss():
    rows = list(attention_counts.rows_of("sm_90a", 128, tokens=256))
    assert [row.cells[2:4] for row in rows] == [[0.75, 0]] * 3
    assert [row.met for row in rows] == [False] * 3


def test_the_figures_are_met(tmp_path):
    result = CliRunner().invoke(main, ["bench", "--only", "products", "--out", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert result.output.count(" met") == 12
