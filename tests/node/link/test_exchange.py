import networkx as nx
import numpy as np
import pytest
from simulation import LIMITS, Simulation

from difffl.node.aggregation.attendance import Attendance
from difffl.node.errors import Stranded
from difffl.node.link.protocol.exchange import Exchange, Plan
from difffl.node.link.protocol.messages import Snapshot, Status
from difffl.node.link.protocol.states import TRANSITIONS, State


def random_simulation(seed):
    size = 2 + seed % 6
    graph = nx.random_labeled_tree(size, seed=seed)
    graph.add_edges_from(nx.gnp_random_graph(size, seed % 4 / 5, seed=seed).edges)
    simulation = Simulation(graph, rounds=14, seed=seed)
    simulation.delay = simulation.rng.choice([0.01, 0.3, 0.8])
    for id in simulation.graph:
        simulation.work[id] = simulation.rng.choice([0.1, 0.5, 2])
        simulation.at(simulation.rng.uniform(0, 12), simulation.start, id)
    return simulation


def add_fault(simulation):
    rng, ids = simulation.rng, list(simulation.graph)
    when, id = rng.uniform(0, 45), rng.choice(ids)
    over = when + rng.choice([0.2, 3, 7.5, 9, 25])
    match rng.choice(["loss", "cut", "restart", "lost disk", "power cut", "noise", "narrow"]):
        case "narrow":
            link = id, rng.choice(simulation.graph[id])
            simulation.at(when, simulation.narrow.append, link)
            simulation.at(over, simulation.narrow.remove, link)
        case "loss":
            simulation.at(when, simulation.lose_connection, id)
        case "noise":
            simulation.at(when, simulation.garble, id)
        case "cut":
            side = rng.sample(ids, rng.randint(1, len(ids) - 1))
            simulation.at(when, simulation.cut, side)
            simulation.at(over, simulation.heal, side)
        case kind:
            for each in ids if kind == "power cut" else [id]:
                simulation.at(rng.uniform(0, when), simulation.save, each)
                simulation.at(when, simulation.kill, each)
                if kind == "lost disk":
                    simulation.at(when, simulation.checkpoints.pop, each, None)
                simulation.at(over + rng.uniform(0, 2), simulation.start, each)


def check_faulty_schedule(seed):
    simulation = random_simulation(seed)
    for _ in range(simulation.rng.randint(1, 6)):
        add_fault(simulation)

    simulation.run()

    assert set(simulation.endings) == set(simulation.graph), seed
    # Every fault heals, so a node may be stranded only because the others finished without it.
    assert "done" in simulation.endings.values(), seed
    for process in simulation.lives:
        closed = [outcome.next_round - 1 for outcome in process.outcomes]
        assert closed == sorted(set(closed)), seed
        for round, outcome in zip(closed, process.outcomes, strict=True):
            assert {*outcome.heard, *outcome.missing} == set(simulation.graph[process.id]), seed
            for sender, snapshot in outcome.heard.items():
                assert snapshot.numbers.tolist() == [round, int(sender)], seed
    return simulation


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 2000), marks=pytest.mark.slow)], ids=str)
def test_no_deadlock_no_round_twice_and_no_rounds_mixed(seeds):
    simulations = [check_faulty_schedule(seed) for seed in seeds]
    outcomes = [outcome for each in simulations for history in each.history.values() for outcome in history]
    assert sum(outcome.is_catching_up for outcome in outcomes) > len(seeds) / 4
    assert sum(bool(outcome.missing) for outcome in outcomes) > len(seeds)


def joining_with_nothing_to_catch_up_from():
    """Its one neighbour is far ahead, and has sent noise in place of that round's snapshot."""
    plan = Plan(["1"], {}, rounds=20, limits=LIMITS, network_size=2)
    exchange = Exchange(plan, round=1, previous=None, now=0)
    exchange.greeted("1", plan.hello)
    exchange.heard("1", ahead(9), None, now=0)
    exchange.garbled("1", 9, "noise")
    assert (exchange.advance(0)[1], exchange.state) == (None, State.JOINING_ALONE)
    return exchange


def ahead(round):
    return Status(round, round, has_previous=False, working=None, settled=True, leaving=False, hears_you=True)


def take_the_rare_transitions():
    snapshot = Snapshot(10, 1, 0.1, np.zeros(1, np.float32))
    for round, sent, state in [(10, None, State.JOINING), (10, snapshot, State.WORKING), (1, None, State.WORKING)]:
        (exchange := joining_with_nothing_to_catch_up_from()).heard("1", ahead(round), sent, now=1)
        exchange.advance(1)
        assert (exchange.state, exchange.round) == (state, 11 if sent else 1)
    (exchange := joining_with_nothing_to_catch_up_from()).heard("1", ahead(9), None, now=LIMITS.join_timeout)
    with pytest.raises(Stranded, match="it sent noise"):
        exchange.advance(LIMITS.join_timeout)


def test_every_transition_of_the_table_is_taken(monkeypatch):
    taken, apply = set(), Exchange._apply
    monkeypatch.setattr(Exchange, "_apply", lambda self, *more: (taken.add((self.state, more[0])), apply(self, *more)))
    for seed in range(150):
        check_faulty_schedule(seed)
    take_the_rare_transitions()
    assert {(state, event) for state, events in TRANSITIONS.items() for event in events} - taken == set()


@pytest.mark.slow
def test_delays_lost_connections_and_any_order_of_starting_lose_no_message():
    for seed in range(100):
        simulation = random_simulation(seed)
        for when in range(15, 60, 15):
            simulation.at(when, simulation.lose_connection, simulation.rng.choice(list(simulation.graph)))
        simulation.work["0"] = simulation.rng.choice([1, 3 * LIMITS.timeout])
        simulation.run()
        for history in simulation.history.values():
            assert [(each.next_round, each.missing) for each in history] == [(n, {}) for n in range(2, 16)], seed
            assert not any(each.unlearned for each in history), seed


def test_a_whole_run_stopped_at_any_moment_continues_with_no_round_missed():
    for seed in range(100):
        simulation = random_simulation(seed)
        when = simulation.rng.uniform(12, 25)
        for id in simulation.graph:
            stopped = when + simulation.rng.uniform(0, 1)
            simulation.at(stopped, simulation.save, id)
            simulation.at(stopped, simulation.kill, id)
        simulation.run()
        # A node that already has its final model stays for the others only as long as link.timeout.
        has_finishers = any(round > simulation.rounds for round, _ in simulation.checkpoints.values())
        for id in simulation.graph:
            simulation.at(when + simulation.rng.uniform(2, 7 if has_finishers else 100), simulation.start, id)
        simulation.run()
        for history in simulation.history.values():
            assert [(each.next_round, each.missing) for each in history] == [(n, {}) for n in range(2, 16)], seed
            assert not any(each.unlearned for each in history), seed


def test_three_that_raced_ahead_wait_for_seventeen():
    simulation = Simulation(nx.lollipop_graph(17, 3), rounds=120)
    few = ["17", "18", "19"]
    simulation.start()
    simulation.run(until=lambda: simulation.round_of("0") == 3)
    simulation.cut(few)
    simulation.work |= {id: 0.05 if id in few else 2 for id in simulation.graph}
    simulation.run(until=lambda: simulation.round_of("17") == 100)
    assert simulation.round_of("16") < 20
    simulation.heal(few)
    simulation.work = {id: 0.5 if id in few else 0.05 for id in simulation.graph}
    simulation.run()
    for history in simulation.history.values():
        assert [each.next_round for each in history] == list(range(2, 122))
        assert not history[-1].missing


def test_two_neighbours_that_restart_together_both_catch_up():
    simulation = Simulation(nx.path_graph(4), rounds=60)
    simulation.start()
    simulation.run(until=lambda: simulation.round_of("2") == 30)
    for id in "23":
        simulation.kill(id)
    simulation.at(simulation.now + 1, simulation.start)
    simulation.run()
    for id in "23":
        assert sum(each.is_catching_up for each in simulation.history[id]) == 1
        assert len(simulation.history[id]) < 66
    assert not any(each.is_catching_up for id in "01" for each in simulation.history[id])


def test_a_dead_neighbour_costs_one_timeout_and_nobody_else_is_dropped():
    simulation = Simulation(nx.path_graph(6), rounds=20)
    simulation.start()
    simulation.run(until=lambda: simulation.round_of("5") == 5)
    simulation.kill("5")
    simulation.run(until=lambda: len(simulation.endings) == 5)
    assert simulation.now < 20 * 0.4 + 1.5 * LIMITS.timeout
    missed = {id: {other for each in history for other in each.missing} for id, history in simulation.history.items()}
    assert missed == {"0": set(), "1": set(), "2": set(), "3": set(), "4": {"5"}, "5": set()}


def test_waiting_for_others_does_not_count_against_the_deadline():
    simulation = Simulation(nx.path_graph(4), rounds=6, limits=LIMITS.model_copy(update={"deadline": 20}))
    simulation.start("0", "1", "2")
    simulation.at(100, simulation.start, "3")
    simulation.work["3"] = 19
    simulation.run()
    assert not any(each.missing for history in simulation.history.values() for each in history)


def test_a_neighbour_that_waits_for_ever_is_left_out_in_the_end_and_once():
    limits = LIMITS.model_copy(update={"deadline": 10})
    simulation = Simulation(nx.path_graph(4), rounds=10, limits=limits)
    simulation.start("0", "1")
    simulation.limits = limits.model_copy(update={"join_timeout": 10**6})
    simulation.start("2")  # It waits for 3, which never comes.
    simulation.run(until=lambda: len(simulation.endings) == 2)
    assert simulation.now < 1.2 * simulation.processes["1"].exchange.plan.longest_wait
    assert simulation.history["1"][-1].missing == {"2": "it has been waiting for others too long"}


def unlearned(simulation, id):
    return [round for outcome in simulation.history[id] for round in outcome.unlearned]


def test_a_link_that_carries_no_snapshot_is_given_up_once_and_retried_ever_more_rarely():
    simulation = Simulation(nx.complete_graph(3), rounds=1500)
    simulation.narrow.append(("0", "1"))
    simulation.start()
    simulation.run(until=lambda: simulation.round_of("1") == 2)
    assert simulation.now < 2 * LIMITS.timeout
    simulation.run()
    assert set(simulation.endings.values()) == {"done"}
    assert simulation.now > 50 * LIMITS.timeout
    assert simulation.snapshots_sent["0", "1"] <= 12
    assert {why for each in simulation.history["1"] for why in each.missing.items()} == {
        ("0", "its snapshots do not reach us: the link is too slow for link.timeout, or keeps breaking")
    }
    assert not any(each.missing for each in simulation.history["2"])
    # A retry holds up the statuses behind it, and so costs the other direction a few rounds.
    assert sum(bool(each.missing) for each in simulation.history["0"]) < 0.02 * simulation.rounds
    assert not any(unlearned(simulation, id) for id in "012")


def test_a_link_that_carries_snapshots_again_is_taken_back():
    simulation = Simulation(nx.complete_graph(3), rounds=400)
    simulation.narrow.append(("0", "1"))
    simulation.at(40, simulation.narrow.clear)
    simulation.start()
    simulation.run()
    assert simulation.history["1"][0].missing
    assert not any(each.missing for each in simulation.history["1"][-100:])


def test_a_node_that_no_snapshot_reaches_does_not_hold_up_the_others():
    simulation = Simulation(nx.path_graph(3), rounds=20)
    simulation.narrow.append(("1", "2"))
    simulation.start()
    simulation.run(until=lambda: len(simulation.endings) == 2)
    assert simulation.now < 20 * 0.4 + 2 * LIMITS.timeout
    simulation.run()
    assert simulation.endings == {"0": "done", "1": "done", "2": "stranded"}


def test_any_links_may_carry_no_snapshot_and_every_wait_still_ends():
    for seed in range(60):
        simulation = random_simulation(seed)
        links = [(id, other) for id, others in simulation.graph.items() for other in others]
        simulation.narrow += simulation.rng.sample(links, simulation.rng.randint(1, min(3, len(links))))
        simulation.run(limit=len(simulation.graph) * (LIMITS.join_timeout + 5 * LIMITS.timeout))
        assert set(simulation.endings) == set(simulation.graph), seed
        assert all(simulation.snapshots_sent[link] <= 16 for link in simulation.narrow), seed


@pytest.mark.parametrize("fault", ["its snapshots never arrive", "it is always just late", "it only ever catches up"])
def test_a_node_knows_the_rounds_in_which_nobody_combined_its_model(fault):
    simulation = Simulation(nx.complete_graph(3), rounds=12, limits=LIMITS.model_copy(update={"deadline": 5}))
    if fault == "its snapshots never arrive":
        simulation.narrow += [("2", "0"), ("2", "1")]
    else:
        simulation.work = {"0": 4, "1": 4, "2": 13 if fault == "it is always just late" else 30}
    simulation.start()
    simulation.run()
    done = simulation.history["2"][-1].next_round - 1
    combined = {each.next_round - 1 for id in "01" for each in simulation.history[id] if "2" in each.heard}
    assert unlearned(simulation, "2") == [round for round in range(1, done + 1) if round not in combined]
    assert len(unlearned(simulation, "2")) > 6
    assert unlearned(simulation, "0") == unlearned(simulation, "1") == []


def test_a_node_that_lost_its_disk_does_not_count_the_rounds_that_it_took_part_in():
    simulation = Simulation(nx.complete_graph(3), rounds=200)
    simulation.start()
    simulation.run(until=lambda: simulation.round_of("2") == 150)
    simulation.kill("2")
    simulation.run(until=lambda: simulation.round_of("0") == 160)
    simulation.start("2")
    simulation.run()
    combined = {each.next_round - 1 for id in "01" for each in simulation.history[id] if "2" in each.heard}
    assert unlearned(simulation, "2") == [round for round in range(1, 201) if round not in combined] != []


@pytest.mark.parametrize(
    ("rounds", "left_out", "is_degraded"),
    [(2, [1], True), (4, [1, 2, 3], True), (40, range(2, 39), True), (40, range(1, 28), False), (40, [38, 39], False)],
)
def test_a_node_is_degraded_if_it_was_left_out_of_most_rounds_and_not_taken_back(rounds, left_out, is_degraded):
    attendance = Attendance()
    attendance.note(rounds, {}, [])
    attendance.note_unlearned(left_out)
    assert attendance.is_unlearned == is_degraded


def test_one_node_with_other_settings_stops_every_node_and_is_named():
    for seed in range(60):
        simulation = random_simulation(seed)
        odd = simulation.rng.choice(list(simulation.graph))
        simulation.handshake[odd] = {"seed": "7"}
        simulation.start()
        simulation.run(limit=60)
        for id in simulation.graph:
            assert f"cannot train with {'' if id == odd else odd}" in simulation.endings[id], seed
        assert not any(simulation.history[id] for id in (odd, *simulation.graph[odd])), seed


def test_nodes_that_come_back_with_other_settings_do_not_stop_a_run_under_way():
    for seed in range(20):
        simulation = Simulation(nx.path_graph(5), rounds=40, seed=seed)
        simulation.start()
        simulation.run(until=lambda: simulation.round_of("3") == 10)  # noqa: B023
        simulation.handshake["4"] = {"seed": "7"}
        for id in "34":
            simulation.kill(id)
        simulation.start("3", "4")
        simulation.run()
        assert [simulation.endings[id] for id in "0123"] == ["done"] * 4, seed
        assert simulation.endings["4"].startswith("cannot train with 3"), seed
