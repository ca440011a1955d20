"""Files as each release wrote them. They are never rewritten, and every later release must open them whole.

A new release adds its own folder: python -m tests.test_fixtures
"""

import shutil
import tempfile
from pathlib import Path

import pytest

import rlkit
from rlkit import exchange
from tests.exchange.servers import redis_server
from tests.helpers import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
FILES = [
    "plain.jsonl",
    *(f"groups.{suffix}" for suffix in ("jsonl", "json", "jsonl.gz", "jsonl.zst", "arrow", "parquet")),
]
RELEASES = sorted(path.name for path in FIXTURES.iterdir())


def kept(name):
    """A group that uses every field and every kind of chunk."""
    media = [
        rlkit.ImageChunk(b"\x89PNG", "png", 4),
        rlkit.ImageAssetPointerChunk("jpeg", "cat.jpg", 8, 6, rlkit.ImageDimensions(4, 3), 2),
        rlkit.DmelChunk(b"\x01\x01\x02ab"),
    ]
    first = rlkit.ModelInput([rlkit.EncodedTextChunk([1, 2]), *media, rlkit.EncodedTextChunk([2**31 - 1])])
    second = first.append(rlkit.EncodedTextChunk([3, 4, 5]))
    turns = [
        rlkit.Transition(first, rlkit.TokensWithLogprobs([3, 4], [-0.5, 0.0], "length", "s1", 2), 0.1, False, {"n": 3}),
        rlkit.Transition(
            second, rlkit.TokensWithLogprobs([6], [-0.1]), 1, True, {"x": 0.5}, {"é": [None, {"a": True}]}
        ),
    ]
    bare = rlkit.Transition(first, rlkit.TokensWithLogprobs([7], None), 0.0, True)
    members = [
        rlkit.Trajectory(turns, second.append_int(6), "completed"),
        rlkit.Trajectory([bare], rlkit.ModelInput.empty()),
    ]
    fields = {"group_id": name, "tags": ["sums"], "policy_version": 7, "metadata": {"run": 1}}
    return rlkit.TrajectoryGroup(
        members, [0.25, -1.0], [{"judge": 1}, {}], [rlkit.RolloutError("OSError", "lost")], **fields
    )


def fill(url):
    with exchange.connect(url, limits=exchange.QueueLimits(max_deliveries=1, dedupe_seconds=10**9)) as queue:
        queue.put(map(kept, ["acked", "aside", "leased", "waiting"]))
        queue.get().ack()
        queue.get().release()
        queue.get(lease_seconds=0.001)


def check(url):
    with exchange.connect(url) as queue:
        assert queue.put([kept("acked"), kept("waiting")]).duplicates == 2
        assert queue.set_aside() == [kept("aside")]
        assert queue.get(9).groups == [kept("leased"), kept("waiting")]
        assert (queue.stats().accepted, queue.stats().acked) == (4, 1)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", FILES)
def test_a_dump_opens_whole(release, name):
    if name.endswith(("arrow", "parquet")):
        pytest.importorskip("pyarrow")
    assert list(rlkit.read_groups(FIXTURES / release / name)) == [kept("a"), kept("b")]


@pytest.mark.parametrize("release", RELEASES)
def test_a_sqlite_queue_opens_whole(release, tmp_path):
    check(f"sqlite:///{shutil.copy(FIXTURES / release / 'queue.db', tmp_path)}")


@pytest.mark.parametrize("release", RELEASES)
def test_a_redis_queue_opens_whole(release, tmp_path):
    shutil.copy(FIXTURES / release / "dump.rdb", tmp_path)
    with redis_server(tmp_path, durable=False) as server:
        check(server.url)


if __name__ == "__main__":
    import redis

    (folder := FIXTURES / rlkit.__version__).mkdir()
    for file in FILES:
        rlkit.write_groups(folder / file, [kept("a"), kept("b")], compact=file != "plain.jsonl")
    fill(f"sqlite:///{folder}/queue.db")
    with tempfile.TemporaryDirectory() as temporary, redis_server(Path(temporary), durable=False) as running:
        fill(running.url)
        redis.Redis.from_url(running.url).save()
        shutil.copy(Path(temporary, "dump.rdb"), folder)
