"""The states of the exchange, and the one table of what moves it between them."""

from enum import Enum


class State(Enum):
    """Where a node's exchange stands."""

    JOINING = "It waits for its neighbours, and sends no snapshot yet."
    JOINING_ALONE = "It has to catch up before it can join, and nobody has a model to give."
    WORKING = "It takes its local steps."
    WAITING = "It has published, and waits for the neighbours' snapshots."
    ALONE = "It has published, and nobody is left to do the round with."
    LEAVING = "Its final model is saved. It stays while a neighbour may need its last snapshot."
    DONE = "No neighbour needs it any more."
    STRANDED = "It gave up waiting for any neighbour."


class Event(Enum):
    """The training loop causes the first two. The exchange concludes the others from what it hears, and the time."""

    PUBLISHED = "published"
    FINISHED = "finished"
    GATHERED = "neighbours present"
    AWAITING = "someone is awaited"
    DESERTED = "nobody is left"
    CLOSED = "round closed"
    CAUGHT_UP = "caught up"
    TIMED_OUT = "join_timeout passed"
    RELEASED = "released"


_JOINING = {Event.GATHERED: State.WORKING, Event.CAUGHT_UP: State.WORKING, Event.TIMED_OUT: State.STRANDED}
_WAITING = {Event.CLOSED: State.WORKING, Event.CAUGHT_UP: State.WORKING}

TRANSITIONS: dict[State, dict[Event, State]] = {
    State.JOINING: _JOINING | {Event.DESERTED: State.JOINING_ALONE},
    State.JOINING_ALONE: _JOINING | {Event.AWAITING: State.JOINING},
    State.WORKING: {Event.PUBLISHED: State.WAITING, Event.FINISHED: State.LEAVING},
    State.WAITING: _WAITING | {Event.DESERTED: State.ALONE},
    State.ALONE: _WAITING | {Event.AWAITING: State.WAITING, Event.TIMED_OUT: State.STRANDED},
    State.LEAVING: {Event.RELEASED: State.DONE},
}
"""Any other pair of a state and an event is a bug."""

JOINING, ALONE = (State.JOINING, State.JOINING_ALONE), (State.ALONE, State.JOINING_ALONE)
LEAVING = State.LEAVING, State.DONE
