import torch

from shardwise.autoshard.protocol.buffers import Buffers

SHAPE = (9, 1 << 20)


def test_memory_is_reused_only_when_no_view_of_it_is_left():
    buffers = Buffers()
    first = buffers.empty(SHAPE, torch.float32).fill_(1)
    address, row = first.data_ptr(), first[3].numpy()
    del first
    second = buffers.empty(SHAPE, torch.float32).fill_(2)
    assert (row == 1).all()
    del row
    assert buffers.empty(SHAPE, torch.int32).data_ptr() == address != second.data_ptr()
