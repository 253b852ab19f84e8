"""What a steady step with split experts asks of the host."""

from unittest import mock

import oracle
import pytest
import torch.distributed as dist
from expert_runs import Mixture, config, sgd, some
from stand_in import counting

from zeropp.comm.control import Control


def count_in_each_pass(layers, settings):
    """The waits for the device in forward and in backward, and the messages between hosts."""
    engine = oracle.start(
        lambda: Mixture("gpt_oss", num_hidden_layers=layers, layer_types=None), settings, sgd
    )
    oracle.advance(engine, range(3))
    batch = oracle.draw(engine.module, 3, dist.get_rank())
    with mock.patch.object(
        Control, "exchange", autospec=True, side_effect=Control.exchange
    ) as talk:
        with counting() as forward:
            loss = engine(batch)
        with counting() as backward:
            engine.backward(loss)
    return forward.host_waits, backward.host_waits, talk.call_count


@pytest.mark.parametrize(("stage", "size"), some([(3, 4)], [(3, 4), (2, 2)]))
def test_the_host_waits_once_for_each_layers_forward_and_not_in_backward(ranks, stage, size):
    settings = config(stage, size, zeropp={"ranks_per_node": 2})
    for one, three in zip(*(ranks.run(4, count_in_each_pass, n, settings) for n in (1, 3))):
        assert three == (one[0] + 2, 0, one[2])  # transformers also waits, to make its masks
