import pytest
from loopback_cluster import start_s3_server
from pyarrow import fs
from report_runs import create_run

from raysweep.config.size import SweepSize
from raysweep.inference.export import _delete_previous_files
from raysweep.storage.archives import extract_archive, write_archive
from raysweep.storage.checkpoints import _is_complete_file, delete_stale_checkpoints, list_retained_trials
from raysweep.storage.store import Store


@pytest.fixture(scope="module")
def s3_environment():
    with start_s3_server("bucket") as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path):
    if request.param == "local":
        return Store.from_location(tmp_path / "run")
    request.getfixturevalue("s3_environment")
    return Store.from_location(f"s3://bucket/{tmp_path.name}")


@pytest.fixture
def sources(store, tmp_path):
    """New versions of two stored files."""
    files = {"model/weights": tmp_path / "weights", "summary.json": tmp_path / "summary.json"}
    for name, file in files.items():
        store.write_bytes(name, b"old")
        file.write_bytes(b"new")
    return files


def test_replacing_files_keeps_the_users_files_and_directories(store, sources):
    for name in ("model/notes.txt", "model/.ipynb_checkpoints/README.md"):
        store.write_bytes(name, b"user")
    store.replace_files(sources)
    assert [store.read_bytes(name) for name in sources] == [b"new", b"new"]
    assert store.list_names("model") == [".ipynb_checkpoints", "notes.txt", "weights"]


def test_an_interrupted_transfer_replaces_no_file(store, sources, monkeypatch):
    copy_files = fs.copy_files

    def copy_or_interrupt(source, *arguments, **options):
        if source.endswith("summary.json"):
            raise KeyboardInterrupt
        copy_files(source, *arguments, **options)

    monkeypatch.setattr(fs, "copy_files", copy_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.replace_files(sources)
    assert [store.read_bytes(name) for name in sources] == [b"old", b"old"]
    assert store.list_names("model") == ["weights"]


def test_a_small_s3_write_is_a_single_put(s3_environment):
    store = Store.from_location("s3://bucket/single")
    store.write_bytes("record.json", b"{}")
    with store.filesystem.open_input_stream(store.get_path("record.json")) as stream:
        assert b"-" not in stream.metadata()["ETag"]  # The ETag of a multipart upload ends with its part count.


def test_a_directory_round_trips_through_an_archive_and_truncation_is_detected(store, tmp_path):
    (tmp_path / "source/nested").mkdir(parents=True)
    (tmp_path / "source/nested/weights").write_bytes(b"content")
    write_archive(store, "files.zip", {"": tmp_path / "source"}, staging_directory=tmp_path)
    assert _is_complete_file(store, "files.zip")
    assert extract_archive(store, "files.zip", tmp_path / "copy")
    assert (tmp_path / "copy/nested/weights").read_bytes() == b"content"
    for size in (30, 0):
        store.write_bytes("files.zip", store.read_bytes("files.zip")[:size])
        assert not _is_complete_file(store, "files.zip")


def test_a_new_winner_deletes_only_the_previous_winners_files(store):
    store.write_bytes("model/notes.txt", b"user")
    for names in (["model/first/weights", "model/shared"], ["model/second", "model/shared"]):
        for name in names:
            store.write_bytes(name, b"trial")
        _delete_previous_files(store, names)
    assert not store.has_entry("model/first/weights")
    assert all(store.has_entry(f"model/{name}") for name in ("notes.txt", "second", "shared"))


def test_checkpoint_cleanup_deletes_only_checkpoints(store, tmp_path):
    for name in ("0003-0123abcd.safetensors", "0003-0123abcd.state.safetensors", "mine.safetensors", "old/notes.txt"):
        store.write_bytes(f"checkpoints/{name}", b"content")
    delete_stale_checkpoints(store, [], create_run(tmp_path, 0).metadata)
    assert store.list_names("checkpoints") == ["mine.safetensors", "old"]


@pytest.mark.parametrize(("seeds", "expected_trials"), [(2, [36]), (3, [36, 27, 0])])
def test_the_finalists_and_the_defaults_keep_their_weights_if_the_confirmation_reuses_them(
    tmp_path, seeds, expected_trials
):
    run = create_run(tmp_path, 40)
    for record in (run.records[trial] for trial in (0, 9, 27, 36)):
        record.history[-1].metrics["accuracy"] = 2 + record.trial
    run.metadata.progress.size = SweepSize(trials=40, epochs=9, refine_trials=0, refine_epochs=0, seeds=seeds)
    assert [record.trial for record in list_retained_trials(run.records, run.metadata)] == expected_trials


def test_a_file_name_that_is_not_utf8_round_trips_through_json(store):
    store.write_json("names.json", ["caf\udce9.png", "café.png"])
    assert store.read_json("names.json") == ["caf\udce9.png", "café.png"]
