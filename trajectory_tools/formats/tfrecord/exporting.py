"""Writes a whole source as shards, in one commit."""

from trajectory_tools.formats.format import NOTHING_TO_EXPORT, WriteRequest
from trajectory_tools.formats.series import Chain
from trajectory_tools.formats.tfrecord.draft import Draft
from trajectory_tools.formats.tfrecord.shard_set import ShardSet


def _in_lane(chain: Chain, lane: int) -> Chain:
    for block in chain:
        block.row_info["lane"] = lane
        yield block


def write(request: WriteRequest) -> None:
    shards = ShardSet(
        request.folder,
        if_exists=request.if_exists,
        is_export=True,
        shard_bytes=request.shard_bytes,
        compression=request.compression,
        metadata=request.metadata,
    )

    def fill(draft: Draft) -> None:
        for agent, series in request.series().items():
            shards.declare(agent, series.layout)
            if not series.rows:
                draft.write_empty(agent)
            for lane, chain in enumerate(series.chains(whole_streams=True)):
                draft.write(agent, _in_lane(chain, lane))

    try:
        shards.open()
        if not shards.transact(fill):
            raise ValueError(NOTHING_TO_EXPORT)
        shards.close()  # If Ctrl-C comes within this, the next one still frees the folder.
    finally:
        shards.close()
