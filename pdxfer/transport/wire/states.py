"""Every state of a leg, which is one request between one prefill rank and one decode rank.

A step that a table lacks is one that the protocol does not allow.
"""

from enum import StrEnum, auto

from pdxfer.errors import ProtocolError


class State(StrEnum):
    OFFERED = auto()
    WRITING = auto()
    LANDED = auto()  # decode has the bytes, and waits for Finish
    REVOKING = auto()  # failed, and both ends may still be at work
    QUARANTINED = auto()  # failed, and the writer may still be at work
    STOPPING = auto()  # failed, and this end's engine may still be at work
    DONE = auto()
    FAILED = auto()


class Step(StrEnum):
    GRANT = auto()
    LAND = auto()
    COMPLETE = auto()
    ABORT = auto()  # by either side, or by the loss of the peer
    ENGINE_STOPS = auto()
    WRITER_STOPS = auto()  # it said so, died, or was cut off


Table = dict[State, dict[Step, State]]
# In these nothing reads or writes the leg's blocks.
SETTLED = (State.DONE, State.FAILED)

PREFILL: Table = {
    State.OFFERED: {
        Step.GRANT: State.WRITING,
        Step.COMPLETE: State.DONE,  # a leg that owes nothing needs no grant
        Step.ABORT: State.FAILED,
    },
    State.WRITING: {Step.COMPLETE: State.DONE, Step.ABORT: State.STOPPING},
    State.STOPPING: {
        Step.COMPLETE: State.STOPPING,
        Step.ABORT: State.STOPPING,
        Step.ENGINE_STOPS: State.FAILED,
    },
}

DECODE: Table = {
    State.OFFERED: {
        Step.GRANT: State.WRITING,
        Step.COMPLETE: State.DONE,
        Step.ABORT: State.FAILED,
    },
    State.WRITING: {Step.LAND: State.LANDED, Step.ABORT: State.REVOKING},
    State.LANDED: {Step.COMPLETE: State.DONE, Step.ABORT: State.FAILED},
    State.REVOKING: {
        Step.ABORT: State.REVOKING,
        Step.ENGINE_STOPS: State.QUARANTINED,
        Step.WRITER_STOPS: State.STOPPING,
    },
    State.QUARANTINED: {
        Step.ABORT: State.QUARANTINED,
        Step.ENGINE_STOPS: State.QUARANTINED,
        Step.WRITER_STOPS: State.FAILED,
    },
    State.STOPPING: {
        Step.ABORT: State.STOPPING,
        Step.WRITER_STOPS: State.STOPPING,
        Step.ENGINE_STOPS: State.FAILED,
    },
}


def advance(table: Table, state: State, step: Step) -> State:
    try:
        return table[state][step]
    except KeyError:
        raise ProtocolError(f"A transfer that is {state.name} cannot {step.name}.") from None
