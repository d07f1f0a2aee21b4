"""Simulated, on torch's fake process group. It shows sizes only; behaviour is tested on real ranks."""

from scripts.benchmarks.scale import simulate


def test_what_a_rank_sends_and_receives_grows_with_neither_ranks_nor_tensors():
    small, large = simulate(16, layers=1), simulate(1024, layers=6, replicas=128)
    assert small["exchanges"] == large["exchanges"] == 1
    assert large["sent"] <= small["sent"] + 2 < 1000  # the rank's own number is longer
    assert large["received"] == small["received"] < 300
