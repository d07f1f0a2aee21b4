"""Simulated, on torch's fake process group. It shows sizes only; behaviour is tested on real ranks."""

from scripts.benchmarks.scale import simulate
from scripts.benchmarks.scale_saving import simulate as simulate_saving
from scripts.benchmarks.scale_store import Noted, replay


def test_what_a_rank_sends_and_receives_grows_with_neither_ranks_nor_tensors():
    small, large = simulate(16, layers=1), simulate(1024, layers=6, replicas=128)
    assert small["exchanges"] == large["exchanges"] == 1
    assert large["sent"] <= small["sent"] + 2 < 1000  # the rank's own number is longer
    assert large["received"] == small["received"] < 300


def test_a_save_blocks_for_one_short_exchange_and_its_manifest_does_not_list_each_tensor_for_each_rank():
    (_, small), (_, large) = simulate_saving(16, layers=1, keep=2), simulate_saving(1024, layers=3, keep=2)
    assert small["blocking exchanges"] == large["blocking exchanges"] == 1
    assert large["blocking sent"] == small["blocking sent"] < 100
    assert (large["background exchanges"], large["listings"]) == (small["background exchanges"], small["listings"])
    assert large["manifest bytes"] < 1024 * 1000


def test_no_rank_makes_a_request_for_each_of_the_others():
    look = Noted("x" * 900, {"hash": [1, 2]}, 0)  # as long as a look's message is
    counts, busiest = replay([look, look], 16_384, reply_bytes=0)
    assert busiest < 16_384 / 50
    assert counts["requests"] < 8 * 16_384
