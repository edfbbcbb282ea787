import gzip
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest

from isdm_gis import InputError, import_ebird
from isdm_gis.core.progress import collect_notices, use_progress_display
from isdm_gis.surveys.io import tsv
from isdm_gis.surveys.io.tsv import UniformLines
from isdm_gis.surveys.readers.ebird import reader
from tests.surveys.downloads import THRUSH, WARBLER, checklist, dropped, read, report, write_ebird


@pytest.fixture
def pair(tmp_path):
    """Twelve checklists: the thrush is on the odd ones, and the warbler on the first."""
    lists = [checklist(number, comment="plain") for number in range(1, 13)]
    reports = [report(one) for one in lists[::2]] + [report(lists[0], WARBLER, count=3)]
    return write_ebird(tmp_path, lists, reports)


def detections(layer, species=THRUSH):
    return dict(zip(layer["checklist_id"], layer[species], strict=True))


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def edit_line(path, number, change):
    lines = path.read_bytes().split(b"\n")
    lines[number - 1] = change(lines[number - 1])
    path.write_bytes(b"\n".join(lines))


def test_zero_fills_many_species_by_either_name(pair):
    layer = import_ebird(*pair, species=["wood thrush", "Setophaga cerulea"])
    assert layer["wood thrush"].tolist() == [1, 0] * 6
    assert layer["Setophaga cerulea_count"].tolist() == [3] + [0] * 11
    first = layer.iloc[0]
    assert (first["year"], first["day"], first["time"], first["duration"]) == (2020, 153, 6.5, 30)
    assert (first.geometry.x, first.geometry.y, layer.crs.to_epsg()) == (-76.999, 41, 4326)


def test_shared_checklists_subspecies_uncounted_and_incomplete(tmp_path):
    lists = [
        checklist(99, group="G7", duration=10),
        checklist(100, group="G7", duration=20),
        *(checklist(number) for number in (3, 4, 7)),
        checklist(5, complete=0),
        checklist(6, complete=0),
    ]
    reports = [
        report(lists[0], count=4),
        report(lists[2], count=2),
        report(lists[2], count=5, category="issf"),
        report(lists[3], count="X"),
        report(lists[3], count=2, category="issf"),
        report(lists[4], approved=0),
        report(lists[5]),
    ]
    layer = import_ebird(*write_ebird(tmp_path, lists, reports), species=THRUSH)
    assert detections(layer) == {"G7": 1, "S3": 1, "S4": 1, "S7": 0}
    assert layer[f"{THRUSH}_count"].fillna(-1).tolist() == [4, 7, -1, 0]
    assert layer["duration"][0] == 20  # S100 sorts before S99 as text
    assert dropped(layer) == {"a copy of a shared checklist": 1, "incomplete checklist": 2}
    assert dropped(layer, "ebird observations") == {"not approved": 1}


def test_default_filters_and_their_replacement(tmp_path):
    lists = [
        checklist(1, protocol="Stationary", distance=""),
        checklist(2, distance=""),
        checklist(3, duration=300),
        checklist(4, distance=10),
        checklist(5, observers=10),
        checklist(6, protocol="Stationary (2 band, 25m)", distance=""),
        checklist(7, date="2020-01-15"),
        checklist(8, duration=0),
    ]
    files = write_ebird(tmp_path, lists, [report(lists[0])])

    def kept(**keys):
        return " ".join(import_ebird(*files, species=THRUSH, **keys)["checklist_id"])

    assert import_ebird(*files, species=THRUSH)["distance"].tolist() == [0, 1.5]
    assert kept() == "S1 S7"
    assert kept(season=("05-25", "07-05")) == "S1"
    assert kept(season=("12-01", "01-15")) == "S7"
    assert kept(keep={"Duration": {"above": 0, "at_most": 300}}) == "S1 S3 S7"
    assert kept(keep={"protocol": "travelling"}) == "S7"
    assert len(kept(default_filters=False).split()) == 8
    with pytest.raises(InputError, match="year is not at least 1999"):
        kept(years=1999)


def test_region_by_code_and_bounds(tmp_path):
    lists = [checklist(1), checklist(2, state="US-NY"), checklist(3)]
    files = write_ebird(tmp_path, lists, [report(one) for one in lists[:2]])
    layer = import_ebird(*files, species=THRUSH, region="us-pa")
    assert detections(layer) == {"S1": 1, "S3": 0}
    assert dropped(layer) == {"outside us-pa": 1}
    assert len(import_ebird(*files, species=THRUSH, bounds=(-76.9985, 40, -70, 42))) == 2
    with pytest.raises(InputError, match="Did you mean 'US-PA'"):
        import_ebird(*files, species=THRUSH, region=["US-NY", "US-PE"])


def test_the_unvetted_file_of_a_download_is_passed_over(pair, tmp_path):
    (tmp_path / "ebd_unvetted.txt").write_bytes(pair[0].read_bytes())
    assert import_ebird(tmp_path, species=THRUSH)[THRUSH].tolist() == [1, 0] * 6


def tab_on_some_lines(text):
    lines = text.split(b"\n")[:-1]
    return b"".join(line + b"\t" * (number % 2) + b"\n" for number, line in enumerate(lines))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"\n", b"\t\n"),
        lambda text: text.replace(b"\n", b"\t\n", 3),
        tab_on_some_lines,
        lambda text: text.replace(b"plain", b'a 2" gap', 1),
        lambda text: text.replace(b"plain", b'"opens', 1),
        lambda text: text.replace(b"plain", b"caf\xe9 \x00\x85\r."),
        lambda text: text.replace(b"\n", b"\t\r\n"),
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\n\n"),
        lambda text: text[:-1],
        lambda text: text[: text.index(b"\n")].lower() + text[text.index(b"\n") :],
    ],
)
@pytest.mark.parametrize("block", [300, 1 << 20])
def test_quirks_lose_no_record(pair, change, block, monkeypatch):
    clean = import_ebird(*pair, species=THRUSH)
    monkeypatch.setattr(tsv, "BLOCK_BYTES", block)
    for path in pair:
        edit(path, change)
    layer = import_ebird(*pair, species=THRUSH)
    pd.testing.assert_frame_equal(layer, clean)
    assert layer.attrs == clean.attrs


@pytest.mark.parametrize("trailing_tab", [b"", b"\t"])
@pytest.mark.parametrize("block", [300, 1 << 20])
def test_uneven_rows_are_counted_and_make_no_zero(pair, trailing_tab, block, monkeypatch):
    monkeypatch.setattr(tsv, "BLOCK_BYTES", block)
    for path in pair:
        edit(path, lambda text: text.replace(b"\n", trailing_tab + b"\n"))
    edit_line(pair[0], 3, lambda line: line.replace(b"URN", b"URN\t"))
    edit_line(pair[0], 4, lambda line: line.replace(b"\t1.5\t\t", b"\t1.5\t"))
    edit_line(pair[1], 8, lambda line: line.replace(b"\t30\t", b"\t30\t\t"))
    layer = import_ebird(*pair, species=[THRUSH, WARBLER]).set_index("checklist_id")
    assert layer.loc[["S3", "S5"], THRUSH].isna().all()
    assert layer.loc[["S3", "S5"], WARBLER].tolist() == [0, 0]
    assert "S7" not in layer.index
    assert [reason[-6:] for reason in dropped(layer)] == ["line 8"]
    assert [reason[-9:] for reason in dropped(layer, "ebird observations")] == ["line 3, 4"]


def test_line_counting_agrees_with_plain_counting():
    rng = np.random.default_rng(0)
    for _ in range(300):
        lines = [rng.permutation([9] * 5 + [65] * rng.integers(60, 200)) for _ in range(6)]
        for place in rng.choice(6, rng.integers(3), replace=False):
            lines[place][rng.integers(60)] = rng.choice([9, 65])
        block = b"".join(bytes(line.tolist()) + b"\n" for line in lines)
        even = all((line == 9).sum() == 5 for line in lines)
        assert len(UniformLines.from_bytes(np.frombuffer(block, np.uint8), 5) or ()) == 6 * even


@pytest.mark.parametrize("columns", [[0], [2, 3], [5]])
def test_picking_lines_misses_none(columns):
    rng = np.random.default_rng(1)
    names = ["Ou", "Sora", "Wood Thrush", "Hermit Thrush", "", "x" * 63, "y" * 64, "z" * 150]
    rows = [[*rng.choice(names, 6, p=[0.3, 0.1, 0.1, 0.2, 0.24, *[0.02] * 3])] for _ in range(3000)]
    rows = [[*row[:4], "-" * 64, row[5]] for row in rows]
    block = "".join("\t".join(row) + "\n" for row in rows).encode()
    lines = UniformLines.from_bytes(np.frombuffer(block, np.uint8), 5)
    for name in filter(None, names):
        holding = np.array([name in [row[column] for column in columns] for row in rows])
        mask = lines.find_candidates(columns, [name.upper()])
        assert mask[holding].all()
        assert columns == [5] or mask[~holding].mean() < 0.2
        expected = ["\t".join(row) for row, held in zip(rows, holding, strict=True) if held]
        assert lines.take(np.flatnonzero(holding)).decode().splitlines() == expected


def test_archives_read_as_the_plain_files(pair, tmp_path):
    clean = import_ebird(*pair, species=THRUSH)
    zipped = [path.with_suffix(".txt.gz") for path in pair]
    for path, packed in zip(pair, zipped, strict=True):
        packed.write_bytes(gzip.compress(path.read_bytes()))
    (tmp_path / "BCRCodes.txt").write_text("other")
    with tarfile.open(tmp_path / "é 1.tar", "w") as tar:
        for path in [*zipped, tmp_path / "BCRCodes.txt"]:
            tar.add(path, path.name)
    with zipfile.ZipFile(tmp_path / "ebd.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in [*pair, tmp_path / "BCRCodes.txt"]:
            archive.write(path, f"download/{path.name}")
        archive.writestr("__MACOSX/._ebd.txt", "")
    for files in (zipped, [tmp_path / "é 1.tar"], [tmp_path / "ebd.zip"]):
        pd.testing.assert_frame_equal(import_ebird(*files, species=THRUSH), clean)
    edit(zipped[0], lambda content: content[:-30])
    with pytest.raises(InputError, match="cut short"):
        import_ebird(*zipped, species=THRUSH)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-60], "cut short"),
        (lambda text: text.replace(b"\t", b","), "not a header of tab-separated"),
        (lambda text: text.decode().encode("utf-16"), "not a header of tab-separated"),
        (lambda text: text.replace(b"2020-06-01", b"6/1/2020"), "'6/1/2020' for OBSERVATION DATE"),
        (lambda text: text.replace(b"LATITUDE", b"LAT"), "no column LATITUDE"),
        (lambda text: text[: text.index(b"\n") + 1], "no rows"),
    ],
)
def test_a_rewritten_file_is_refused(pair, change, message):
    edit(pair[1], change)
    with pytest.raises(InputError, match=message):
        import_ebird(*pair, species=THRUSH)


def test_files_in_the_wrong_role_are_refused(pair):
    for files, message in [
        (pair[::-1], "observations first"),
        (pair[:1] * 2, "holds observations"),
        (pair[:1], "zeros come from the sampling file"),
    ]:
        with pytest.raises(InputError, match=message):
            import_ebird(*files, species=THRUSH)


def test_an_absent_species_is_never_zeros(pair):
    with pytest.raises(InputError, match="Did you mean 'Cerulean Warbler'"):
        import_ebird(*pair, species=[THRUSH, "Caerulean Warbler"])
    source = {"ebird": {"format": "ebird", "path": pair[0], "sampling": pair[1]}}
    with collect_notices() as notices:
        assert read(source, [THRUSH, "Caerulean Warbler"])["ebird"].species == (THRUSH,)
    assert "Did you mean 'Cerulean Warbler'" in notices[0]
    with pytest.raises(InputError, match="no record of 'Dodo'"):
        read(source, ["Dodo"])


def test_only_species_are_zero_filled(tmp_path):
    files = write_ebird(tmp_path, [checklist(1)], [report(checklist(1), "gull sp.")])
    with pytest.raises(InputError, match="group of species"):
        import_ebird(*files, species="gull sp.")


def test_presence_only_has_no_zeros(pair):
    layer = import_ebird(pair[0], species=[THRUSH, WARBLER], presence_only=True)
    assert layer[THRUSH].tolist() == [1] * 6
    assert layer[WARBLER].fillna(-1).tolist() == [1] + [-1] * 5


def test_progress_reaches_the_size_of_the_file(pair):
    done = {}
    with use_progress_display(lambda task: done.update({task.label: task.done / task.total})):
        import_ebird(*pair, species=THRUSH)
    assert done == {"Reading ebd.txt": 1, "Reading ebd_sampling.txt": 1}


def years_of_checklists():
    days = pd.date_range("2018-01-01", "2020-12-31")
    states = ["US-PA", "US-PA", "US-NY"]
    return [
        checklist(n, date=f"{day:%F}", edited=f"{day:%F}", state=states[n % 3])
        for n, day in enumerate(days.repeat(2))
    ]


@pytest.mark.parametrize(
    ("covered", "evidence", "way_out"),
    [
        (lambda one: one["state"] == "US-PA", "is from US-PA", {"region": "US-PA"}),
        (lambda one: one["date"] >= "2019", "dated before 2019-01", {"years": (2019, 2020)}),
        (lambda one: one["date"] < "2020-09", "dated after 2020-08", {"years": (2018, 2019)}),
        (
            lambda one: one["date"] >= "2019" and one["date"][5:7] == "06",
            "dated (before 2019-06|after 2020-06)",
            {"same_download": True},
        ),
    ],
)
def test_a_wider_sampling_file_is_refused(tmp_path, covered, evidence, way_out):
    lists = years_of_checklists()
    files = write_ebird(tmp_path, lists, [report(one) for one in lists[::2] if covered(one)])
    with pytest.raises(InputError, match=f"{evidence}.*false zeros"):
        import_ebird(*files, species=THRUSH)
    assert import_ebird(*files, species=THRUSH, **way_out)[THRUSH].any()


def test_a_migrant_is_not_taken_for_a_mismatch(tmp_path, monkeypatch):
    lists = years_of_checklists()
    summer = [report(one) for one in lists[::2] if one["date"][5:7] in ("05", "06", "07")]
    named = write_ebird(tmp_path, lists, summer, stem="ebd_US_woothr_relMay-2025")
    assert import_ebird(*named, species=THRUSH)[THRUSH].sum() == len(summer)
    # A sample of other species' rows shows that the rest of the year is covered.
    monkeypatch.setattr(reader, "COVERAGE_SAMPLE_BYTES", 100_000)
    renamed = write_ebird(tmp_path, lists, summer + [report(one, "Crow") for one in lists])
    assert import_ebird(*renamed, species=THRUSH)[THRUSH].sum() == len(summer)


def test_other_releases_and_unknown_checklists_are_refused(pair, tmp_path):
    may = pair[0].rename(tmp_path / "ebd_relMay-2025.txt")
    june = pair[1].rename(tmp_path / "ebd_relJun-2025_sampling.txt")
    with pytest.raises(InputError, match="May-2025 and Jun-2025"):
        import_ebird(may, june, species=THRUSH)
    files = write_ebird(tmp_path, [checklist(1)], [report(checklist(1)), report(checklist(2))])
    with pytest.raises(InputError, match=r"S2.*no row in the sampling file"):
        import_ebird(*files, species=THRUSH)


def test_shared_checklist_uses_its_first_complete_copy(tmp_path):
    lists = [
        checklist(10, group="G7", complete=0, duration=10),
        checklist(11, group="G7", duration=20),
        checklist(12, group="G7", duration=30),
        *(checklist(number, group="G8", complete=0) for number in (13, 14)),
    ]
    layer = import_ebird(*write_ebird(tmp_path, lists, [report(lists[0])]), species=THRUSH)
    assert detections(layer) == {"G7": 1}
    assert layer["duration"].tolist() == [20]
    assert dropped(layer) == {"a copy of a shared checklist": 3, "incomplete checklist": 1}
