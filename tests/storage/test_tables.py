import pandas as pd

from isdm_gis.storage.tables import write_csv


def test_signed_numbers_and_a_lone_dash_are_written_unchanged(tmp_path):
    unchanged, formulas = ["-", "-1e-05", "+1.5E3", "-1,5"], ["-1+2", "-e5", "+A1"]
    write_csv(pd.DataFrame({"cell": unchanged + formulas}), tmp_path / "table.csv")
    expected = unchanged + [f"'{formula}" for formula in formulas]
    assert pd.read_csv(tmp_path / "table.csv", dtype=str)["cell"].tolist() == expected
