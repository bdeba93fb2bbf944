"""A camera against an aggregator that breaks the rules."""

import math

import numpy as np
import pytest

from edge_agent.federation.identity import Identity, Roster, Signer, issue_credential
from edge_agent.federation.protocol import ProtocolError, pb
from edge_agent.federation.round_handler import RoundHandler
from edge_agent.federation.secure_aggregation.client import SecAggClient
from edge_agent.federation.secure_aggregation.cohort import compute_terms_digest
from edge_agent.federation.update_strategies import select_strategy
from tests.federation.fleets import TARGET, advance_to, build_round_config_for, make_fleet


@pytest.fixture
def fleet():
    return make_fleet([3] * 8, epsilon=1)


def get_phase_requests(name, fleet, **options):
    return advance_to(name, fleet, *build_round_config_for(fleet, 1, epsilon=1), **options)


def test_retry_gets_the_same_bytes_and_a_new_attempt_is_charged(fleet):
    handler, request = fleet.handlers[0], get_phase_requests("upload", fleet)[0]
    first = handler.handle_request(request).SerializeToString()
    assert handler.handle_request(request).SerializeToString() == first
    assert handler.ledger.get_release_count() == 1
    assert handler.handle_request(get_phase_requests("upload", fleet)[0]).upload.releases == 2


def test_second_upload_with_fewer_peers_is_rejected(fleet):
    handler, request = fleet.handlers[0], get_phase_requests("upload", fleet)[0]
    assert handler.handle_request(pb.ToCamera.FromString(request.SerializeToString())).HasField(
        "upload"
    )
    del request.upload.items[3]
    assert "changed" in handler.handle_request(request).decline


def test_nothing_is_sent_if_the_charge_cannot_be_stored(fleet):
    handler, request = fleet.handlers[0], get_phase_requests("upload", fleet)[0]
    handler.ledger._database.connection.execute("PRAGMA query_only = ON")
    with pytest.raises(Exception, match="readonly"):
        handler.handle_request(request)
    assert handler.handle_request(request).decline


def test_forged_peer_credential_is_rejected(fleet):
    config, weights = build_round_config_for(fleet, 1, epsilon=1)
    request = advance_to("shares", fleet, config, weights)[0]
    terms = compute_terms_digest(
        request.attempt, pb.Start(round_config=config.to_bytes(), weights=weights.tobytes())
    )
    stranger = Signer(bytes(32))
    credential = issue_credential(stranger, stranger)
    credential.device_key = fleet.device_keys[7]
    fake = SecAggClient(Identity(stranger, credential), fleet.roster, terms)
    request.shares.members[7].CopyFrom(fake.keys)
    fleet.handlers[0].roster.pinned_identities.clear()
    assert "signature on the credential" in fleet.handlers[0].handle_request(request).decline


def test_second_identity_for_one_invite_is_rejected():
    owner, invite, first, second = (Signer(bytes([n]) * 32) for n in range(4))
    roster = Roster.issue_signed(owner, 1, [pb.RosterEntry(key=invite.public)])
    roster.verify_credential(issue_credential(invite, first))
    with pytest.raises(ProtocolError, match="already used"):
        roster.verify_credential(issue_credential(invite, second))


def test_local_epochs_above_the_cameras_limit_are_declined(fleet):
    config, weights = build_round_config_for(fleet, 1, epsilon=1, local_epochs=11)
    peer = fleet.handlers[0]
    handler = RoundHandler(
        peer.identity, fleet.roster, peer.ledger, peer.data_source, max_local_epochs=10
    )
    request = advance_to("keys", fleet, config, weights)[0]
    assert "max_local_epochs=10" in handler.handle_request(request).decline


def test_revoked_peer_is_rejected(fleet):
    entries = [
        pb.RosterEntry(key=device_key, revoked=device_key == fleet.device_keys[7])
        for device_key in fleet.device_keys
    ]
    fleet.handlers[0].roster = Roster.issue_signed(fleet.owner, 1, entries)
    assert (
        "revoked"
        in fleet.handlers[0].handle_request(get_phase_requests("shares", fleet)[0]).decline
    )


def test_peers_that_were_given_another_model_are_rejected(fleet):
    requests = get_phase_requests("keys", fleet)
    other = pb.ToCamera.FromString(requests[0].SerializeToString())
    other.keys.weights = TARGET.tobytes()
    keys = [
        m.handle_request(r).keys
        for m, r in zip(fleet.handlers, [other, *requests[1:]], strict=True)
    ]
    request = pb.ToCamera(attempt=other.attempt, shares=pb.Cohort(members=keys))
    assert "signature on the keys" in fleet.handlers[0].handle_request(request).decline


def test_replayed_keys_and_shares_are_rejected(fleet):
    start = get_phase_requests("keys", fleet)[0]
    keys = [handler.handle_request(start).keys for handler in fleet.handlers]
    cohort = pb.ToCamera(attempt=start.attempt, shares=pb.Cohort(members=keys))
    old = {p: m.handle_request(cohort).shares.items[0] for p, m in enumerate(fleet.handlers) if p}
    victim = fleet.handlers[0]
    victim.handle_request(get_phase_requests("keys", fleet)[0])
    cohort.shares.members[0].CopyFrom(victim.handle_request(start).keys)
    assert victim.handle_request(cohort).HasField("shares")
    upload = pb.ToCamera(attempt=start.attempt, upload=pb.ByIndex(items=old))
    assert "no peer sealed" in victim.handle_request(upload).decline
    assert victim.ledger.get_release_count() == 0


def truncate_field(repeated, length):
    del repeated[length:]


def truncate_map(items, count):
    for index in sorted(items)[count:]:
        del items[index]


@pytest.mark.parametrize(
    ("phase", "tamper", "reason"),
    [
        ("keys", lambda r: setattr(r.keys, "weights", b"\xff" * 96), "finite"),
        ("keys", lambda r: setattr(r.keys, "round_config", b"\xff"), "malformed"),
        ("shares", lambda r: truncate_field(r.shares.members, 4), "cohort of 4"),
        ("shares", lambda r: r.shares.members.append(r.shares.members[1]), "twice"),
        ("shares", lambda r: setattr(r.shares.members[1], "mask_key", b"k" * 32), "signature"),
        ("shares", lambda r: r.confirm.indices.append(0), "out of order"),
        ("upload", lambda r: truncate_map(r.upload.items, 4), "too few"),
        ("upload", lambda r: r.upload.items.update({1: r.upload.items[2]}), "no peer sealed"),
        ("confirm", lambda r: truncate_field(r.confirm.indices, 5), "too few"),
        ("confirm", lambda r: r.confirm.indices.remove(0), "differ"),
        ("unmask", lambda r: truncate_map(r.unmask.items, 5), "too few"),
        ("unmask", lambda r: r.unmask.items.update({1: r.unmask.items[2]}), "signature"),
    ],
)
def test_tampered_request_is_declined(fleet, phase, tamper, reason):
    request = get_phase_requests(phase, fleet)[0]
    tamper(request)
    assert reason in fleet.handlers[0].handle_request(request).decline


def test_cameras_told_of_different_dropouts_reveal_no_share(fleet):
    everyone = get_phase_requests("confirm", fleet)[0]
    without_last = pb.ToCamera(attempt=everyone.attempt, confirm=pb.Survivors(indices=range(7)))
    signatures = {
        index: handler.handle_request(everyone if index < 4 else without_last).confirm
        for index, handler in enumerate(fleet.handlers[:7])
    }
    request = pb.ToCamera(attempt=everyone.attempt, unmask=pb.ByIndex(items=signatures))
    assert all(handler.handle_request(request).decline for handler in fleet.handlers)


@pytest.mark.parametrize(
    "change",
    [
        {"rho": 0.0},
        {"rho": 1e-9},
        {"rho": math.nan},
        {"values": 25},
        {"spans": (0, 999)},
        {"trunk": "another"},
        {"roster_number": 0},
        {"rounds": 0},
        {"clip": -1.0},
    ],
    ids=str,
)
def test_impossible_plan_is_declined(fleet, change):
    config, weights = build_round_config_for(fleet, 1, epsilon=1)
    request = advance_to("keys", fleet, config.model_copy(update=change), weights)[0]
    assert fleet.handlers[0].handle_request(request).decline


@pytest.mark.parametrize("asked", [2, math.inf])
def test_run_beyond_the_cameras_own_budget_gets_no_window(fleet, asked):
    (part,) = fleet.compute_secure_sums(*build_round_config_for(fleet, 1, epsilon=asked))
    assert part.survivors == 8
    assert all(handler.ledger.get_spending().max_rho == 0 for handler in fleet.handlers)
    assert asked == 2 or not part.total.any()


def test_unmasked_sum_carries_the_noise_that_was_accounted():
    fleet = make_fleet([0] * 10, epsilon=1, target=np.zeros(40_000))
    config, weights = build_round_config_for(fleet, 1, epsilon=1, keep=1, max_values=40_000)
    (part,) = fleet.compute_secure_sums(
        config, weights, lambda camera, phase: camera < 3 and phase != "keys"
    )
    # Seven survive, and six of them must suffice.
    needed = select_strategy(config).sensitivity / math.sqrt(2 * config.release_rho)
    assert part.total.std() == pytest.approx(needed * math.sqrt(7 / 6), rel=0.05)


def test_busy_empty_and_failing_cameras_send_uploads_of_equal_size(fleet):
    fleet.handlers[1].data_source.reports_busy = True
    fleet.handlers[2].data_source.held = []
    fleet.handlers[3].data_source.list_windows = lambda: 1 / 0
    fleet.handlers[4].data_source.compute_gradient = lambda window, weights: 1 / 0
    requests = get_phase_requests("upload", fleet)
    replies = [m.handle_request(r) for m, r in zip(fleet.handlers, requests, strict=True)]
    assert len({(reply.ByteSize(), reply.upload.releases) for reply in replies}) == 1
    assert fleet.handlers[1].ledger.get_spending().max_rho == 0


def test_failing_window_does_not_exclude_other_windows():
    fleet = make_fleet([3] * 5)
    fleet.handlers[0].data_source.compute_gradient = lambda window, weights: {
        "0": TARGET,
        "2": TARGET,
    }[window]
    config, weights = build_round_config_for(fleet, 1, clip=0, keep=1)
    total = config.codec.decode(
        fleet.handlers[0].compute_private_update(select_strategy(config), weights, 5)
    )
    assert np.linalg.norm(total) == pytest.approx(2, abs=0.1)


def test_default_handler_never_repeats_its_noise(fleet):
    config, weights = build_round_config_for(fleet, 1, epsilon=1)
    simulated = fleet.handlers[0]
    simulated.data_source.held = []
    handler = RoundHandler(
        simulated.identity, fleet.roster, simulated.ledger, simulated.data_source
    )
    first, second = (
        handler.compute_private_update(select_strategy(config), weights, 8) for _ in range(2)
    )
    assert (first != second).any()
