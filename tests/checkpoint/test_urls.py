"""A URL never becomes a local folder, and its credentials are never shown."""

import functools
import http.server
import os
import shutil
import threading
import traceback
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import tiny
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import known_implementations
from ranks import Log
from saved_runs import assert_same, resume, start, train_and_save

from zeropp import urls
from zeropp.cli.main import main
from zeropp.errors import CheckpointError, ConfigError
from zeropp.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read

STAGE_3 = Path(__file__).parent / "fixtures/zeropp/stage3"
CONFIG = tiny.config(3, {"gather_16bit_weights_on_model_save": True})


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://bucket/run@2", "s3://bucket/run@2"),
        ("ftp://me:hunter2@host:21/run", "ftp://***@host:21/run"),
        ("ftp://me:hun/te?r@2x@host/run", "ftp://***"),
        ("ftp://me:hun/ter@2x@host/run", "ftp://***@host/run"),
        ("http://host:80/run?by=a@b&sig=hunter2", "http://***"),
        ("ftp://me:hunter 2@host/run", "ftp://***@host/run"),
        ("https://hunter2@host/run?a=1&sig=hunter%32", "https://***@host/run?***"),
        ("zip://run::ftp://me:hunter2@host/a.zip", "zip://run::ftp://***@host/a.zip"),
        ("a1://me:hunter2@h?x=hunter2::b1://me:hunter2@h", "a1://***@h?***::b1://***@h"),
        ("ftp:/me:hunter2@host", "ftp:/***@host"),
    ],
)
def test_credentials_are_hidden(url, shown):
    assert urls.shown(url) == shown
    assert urls.describe(OSError(f"no {url}"), url).count("hun") == 0


def round_trip(url, cwd):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cwd)
        train_and_save(CONFIG, url, steps=1, tag="global_step3")
        saved = train_and_save(CONFIG, url, async_save=True)
        assert_same(resume(CONFIG, url, steps=[])[1], saved)
        start(CONFIG).save_16bit_model(url)
    system, path = fsspec.core.url_to_fs(url)
    assert len(system.find(path)) == 5 and not os.listdir(cwd)


@pytest.mark.parametrize("start", ["memory://", "file://", "simplecache::memory://"])
def test_a_url_is_no_local_folder(ranks, tmp_path, start):
    (tmp_path / "cwd").mkdir()
    ranks.run(1, round_trip, f"{start}{tmp_path}/run [1]/", tmp_path / "cwd")


def follow_another_job(folder):
    cached, plain = f"simplecache::memory://{folder}", f"memory://{folder}"
    engine = start(CONFIG)
    for turn, url in enumerate([plain, plain, f"{plain}//.//", f"{plain}/a/.."]):
        engine.save_checkpoint(url, f"turn{turn}", {"turn": turn})
        assert engine.load_checkpoint(cached)[1] == {"turn": turn}


def test_a_cache_or_a_doubled_slash_gives_no_earlier_checkpoint(ranks, tmp_path):
    ranks.run(1, follow_another_job, tmp_path)


def refusals(cwd):
    engine = start(CONFIG)
    missing = {"class": "no_such_package.Files", "err": "Install no_such_package"}
    cases = {
        "s4://me:hunter2@bucket/run": "knows no protocol 's4'",
        f"{cwd}/memory://bucket/run": "knows no protocol",
        "absent://me:hunter2@bucket/run": "Install no_such_package",
        Path("memory://me:hunter2@bucket/run"): "Pass the URL as a string",
        "memory://me:hunter2@bucket/run": "a part of the folder's name",
        "memory://": "names no folder",
        "memory://bucket/run?token=hunter2": "a part of the folder's name",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cwd)
        patch.setitem(known_implementations, "absent", missing)
        for url, message in cases.items():
            for call in (engine.save_checkpoint, engine.load_checkpoint, engine.save_16bit_model):
                with pytest.raises(CheckpointError, match=message) as caught:
                    call(url)
                assert "hunter2" not in "".join(traceback.format_exception(caught.value))
        url = "memory://me:hunter2@bucket/run"
        nvme = {"offload_optimizer": {"device": "nvme", "nvme_path": url}}
        csv = {"enabled": True, "output_path": url}
        for config in (tiny.config(3, nvme), tiny.config(3, csv_monitor=csv)):
            with pytest.raises(ConfigError, match="URL") as caught:
                start(config)
            assert "hunter2" not in str(caught.value)
        assert main(["demo", "--out", url]) == 1
    assert not os.listdir(cwd)


def test_a_url_that_cannot_be_used_names_the_fix(ranks, tmp_path):
    ranks.run(2, refusals, tmp_path)


class Guarded(MemoryFileSystem):
    """Takes a password and a token from its URL, as FTP does, and quotes both when it fails."""

    protocol, failing = "guarded", None

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"].rstrip("/")

    def __getattribute__(self, name):
        if name == Guarded.failing:
            return mock.Mock(side_effect=ValueError("hunter/2 and sesame4 are wrong"))
        return super().__getattribute__(name)


def with_credentials(folder):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    url, engine = f"guarded://me:hunter%2F2@host{folder}?token=sesame4", start(CONFIG)
    said = []
    with Log() as log:
        engine.load_checkpoint(url)
        engine.save_checkpoint(url)
        said.append(engine.load_checkpoint(url)[0])
        assert said[0] == f"guarded://***@host{folder}/global_step0?***"
        for method in ("ls", "open", "info", "cat_file", "rm_file"):
            with mock.patch.object(Guarded, "failing", method):
                try:
                    engine.save_checkpoint(url, async_save=True)
                    engine.load_checkpoint(url)
                except CheckpointError as error:
                    assert f"@host{folder}" in str(error)
                    said += traceback.format_exception(error)
    stored = b"".join(Guarded().cat(Guarded().find(str(folder))).values()).decode("latin1")
    assert "in the background failed" in log.text and "older files remain" in log.text
    assert "".join(said).count("CheckpointError: ") >= 4
    for secret in ("hunter", "sesame"):
        assert secret not in "".join([*said, log.text, stored])


def test_credentials_reach_no_log_error_or_file(ranks, tmp_path):
    ranks.run(1, with_credentials, tmp_path)


def test_a_chained_url_is_read(tmp_path):
    archive = shutil.make_archive(tmp_path / "run", "zip", STAGE_3.parent, STAGE_3.name)
    assert_same(read(f"zip://stage3::file://{archive}"), read(STAGE_3))


class WantsAToken(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if not self.path.endswith("?token=sesame4"):
            return self.send_error(403)
        if not (wanted := self.headers["Range"]):
            return super().send_head()
        first, last = map(int, wanted.removeprefix("bytes=").split("-"))
        self.send_response(206)
        self.end_headers()
        self.wfile.write(Path(self.translate_path(self.path)).read_bytes()[first : last + 1])
        return None

    def log_message(self, *_):
        pass


def test_a_web_server_gets_the_query_with_each_request(capsys):
    pytest.importorskip("aiohttp")
    handler = functools.partial(WantsAToken, directory=STAGE_3.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/stage3?token=sesame"
        try:
            assert main(["inspect", f"{url}4"]) == 0 and main(["inspect", f"{url}5"]) == 1
        finally:
            server.shutdown()
    printed = "".join(capsys.readouterr())
    assert "stage3/global_step3?***" in printed and "403" in printed and "sesame" not in printed
