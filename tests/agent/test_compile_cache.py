from slurmft.agent.compile_cache import CompileCache, local_folder
from slurmft.history.rundir import RunDir


def test_a_spare_gets_what_each_stage_has_compiled_so_far(tmp_path):
    folders = [tmp_path / name for name in ("first", "last", "spare")]
    first, last, spare = (CompileCache(tmp_path / "shared", folder) for folder in folders)
    folders[2].mkdir()
    for turn, (cache, name) in enumerate([(first, "fx/a"), (last, "fx/b"), (first, "triton/0/c")]):
        file = folders[turn % 2] / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
        cache.publish(turn % 2)
    (tmp_path / "shared" / "seat-9.zip").write_text("cut short")
    for _ in range(2):
        spare.fetch()
    files = [file for file in folders[2].rglob("*") if file.is_file()]
    assert sorted(file.read_text() for file in files) == ["fx/a", "fx/b", "triton/0/c"]


def test_a_folder_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    local_folder(RunDir("run")).chmod(0o777)
    assert local_folder(RunDir("run")) is None
