from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Signed(_message.Message):
    __slots__ = ("body", "signature")
    BODY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    signature: bytes
    def __init__(self, body: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Challenge(_message.Message):
    __slots__ = ("nonce",)
    NONCE_FIELD_NUMBER: _ClassVar[int]
    nonce: bytes
    def __init__(self, nonce: _Optional[bytes] = ...) -> None: ...

class RosterEntry(_message.Message):
    __slots__ = ("key", "name", "expires", "revoked", "identity")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    REVOKED_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    name: str
    expires: int
    revoked: bool
    identity: bytes
    def __init__(self, key: _Optional[bytes] = ..., name: _Optional[str] = ..., expires: _Optional[int] = ..., revoked: bool = ..., identity: _Optional[bytes] = ...) -> None: ...

class Roster(_message.Message):
    __slots__ = ("format_version", "number", "entries")
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    format_version: int
    number: int
    entries: _containers.RepeatedCompositeFieldContainer[RosterEntry]
    def __init__(self, format_version: _Optional[int] = ..., number: _Optional[int] = ..., entries: _Optional[_Iterable[_Union[RosterEntry, _Mapping]]] = ...) -> None: ...

class Invite(_message.Message):
    __slots__ = ("format_version", "owner_key", "address", "certificate", "name", "device_secret", "roster_number")
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    OWNER_KEY_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_SECRET_FIELD_NUMBER: _ClassVar[int]
    ROSTER_NUMBER_FIELD_NUMBER: _ClassVar[int]
    format_version: int
    owner_key: bytes
    address: str
    certificate: bytes
    name: str
    device_secret: bytes
    roster_number: int
    def __init__(self, format_version: _Optional[int] = ..., owner_key: _Optional[bytes] = ..., address: _Optional[str] = ..., certificate: _Optional[bytes] = ..., name: _Optional[str] = ..., device_secret: _Optional[bytes] = ..., roster_number: _Optional[int] = ...) -> None: ...

class Credential(_message.Message):
    __slots__ = ("device_key", "identity", "signature")
    DEVICE_KEY_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    device_key: bytes
    identity: bytes
    signature: bytes
    def __init__(self, device_key: _Optional[bytes] = ..., identity: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("name", "size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class ModelSpec(_message.Message):
    __slots__ = ("trunk", "layers")
    TRUNK_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    trunk: str
    layers: _containers.RepeatedCompositeFieldContainer[Layer]
    def __init__(self, trunk: _Optional[str] = ..., layers: _Optional[_Iterable[_Union[Layer, _Mapping]]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("nonce", "credential", "shape", "roster_number", "token", "next_token", "releases")
    NONCE_FIELD_NUMBER: _ClassVar[int]
    CREDENTIAL_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ROSTER_NUMBER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    NEXT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    nonce: bytes
    credential: Credential
    shape: ModelSpec
    roster_number: int
    token: bytes
    next_token: bytes
    releases: int
    def __init__(self, nonce: _Optional[bytes] = ..., credential: _Optional[_Union[Credential, _Mapping]] = ..., shape: _Optional[_Union[ModelSpec, _Mapping]] = ..., roster_number: _Optional[int] = ..., token: _Optional[bytes] = ..., next_token: _Optional[bytes] = ..., releases: _Optional[int] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("version", "weights", "rollback")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ROLLBACK_FIELD_NUMBER: _ClassVar[int]
    version: int
    weights: bytes
    rollback: Signed
    def __init__(self, version: _Optional[int] = ..., weights: _Optional[bytes] = ..., rollback: _Optional[_Union[Signed, _Mapping]] = ...) -> None: ...

class RoundConfig(_message.Message):
    __slots__ = ("run", "round", "rounds", "rho", "max_windows", "trunk", "size", "spans", "values", "value_bits", "clip", "seed", "roster_number", "recount", "local", "evaluation")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    RHO_FIELD_NUMBER: _ClassVar[int]
    MAX_WINDOWS_FIELD_NUMBER: _ClassVar[int]
    TRUNK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    VALUE_BITS_FIELD_NUMBER: _ClassVar[int]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    ROSTER_NUMBER_FIELD_NUMBER: _ClassVar[int]
    RECOUNT_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    run: bytes
    round: int
    rounds: int
    rho: float
    max_windows: int
    trunk: str
    size: int
    spans: _containers.RepeatedScalarFieldContainer[int]
    values: int
    value_bits: int
    clip: float
    seed: bytes
    roster_number: int
    recount: bool
    local: LocalStepConfig
    evaluation: bool
    def __init__(self, run: _Optional[bytes] = ..., round: _Optional[int] = ..., rounds: _Optional[int] = ..., rho: _Optional[float] = ..., max_windows: _Optional[int] = ..., trunk: _Optional[str] = ..., size: _Optional[int] = ..., spans: _Optional[_Iterable[int]] = ..., values: _Optional[int] = ..., value_bits: _Optional[int] = ..., clip: _Optional[float] = ..., seed: _Optional[bytes] = ..., roster_number: _Optional[int] = ..., recount: bool = ..., local: _Optional[_Union[LocalStepConfig, _Mapping]] = ..., evaluation: bool = ...) -> None: ...

class LocalStepConfig(_message.Message):
    __slots__ = ("algorithm", "local_epochs", "mu", "alignment", "groups", "learning_rate", "mean_window_count")
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    LOCAL_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    MU_FIELD_NUMBER: _ClassVar[int]
    ALIGNMENT_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    MEAN_WINDOW_COUNT_FIELD_NUMBER: _ClassVar[int]
    algorithm: str
    local_epochs: int
    mu: float
    alignment: float
    groups: int
    learning_rate: float
    mean_window_count: float
    def __init__(self, algorithm: _Optional[str] = ..., local_epochs: _Optional[int] = ..., mu: _Optional[float] = ..., alignment: _Optional[float] = ..., groups: _Optional[int] = ..., learning_rate: _Optional[float] = ..., mean_window_count: _Optional[float] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("round_config", "weights")
    ROUND_CONFIG_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    round_config: bytes
    weights: bytes
    def __init__(self, round_config: _Optional[bytes] = ..., weights: _Optional[bytes] = ...) -> None: ...

class Keys(_message.Message):
    __slots__ = ("credential", "channel_key", "mask_key", "seed_commitment", "signature")
    CREDENTIAL_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_KEY_FIELD_NUMBER: _ClassVar[int]
    MASK_KEY_FIELD_NUMBER: _ClassVar[int]
    SEED_COMMITMENT_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    credential: Credential
    channel_key: bytes
    mask_key: bytes
    seed_commitment: bytes
    signature: bytes
    def __init__(self, credential: _Optional[_Union[Credential, _Mapping]] = ..., channel_key: _Optional[bytes] = ..., mask_key: _Optional[bytes] = ..., seed_commitment: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Cohort(_message.Message):
    __slots__ = ("members",)
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[Keys]
    def __init__(self, members: _Optional[_Iterable[_Union[Keys, _Mapping]]] = ...) -> None: ...

class ByIndex(_message.Message):
    __slots__ = ("items",)
    class ItemsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.ScalarMap[int, bytes]
    def __init__(self, items: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class Upload(_message.Message):
    __slots__ = ("packed", "releases")
    PACKED_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    packed: bytes
    releases: int
    def __init__(self, packed: _Optional[bytes] = ..., releases: _Optional[int] = ...) -> None: ...

class Survivors(_message.Message):
    __slots__ = ("indices",)
    INDICES_FIELD_NUMBER: _ClassVar[int]
    indices: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, indices: _Optional[_Iterable[int]] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ToCamera(_message.Message):
    __slots__ = ("attempt", "challenge", "welcome", "roster", "model", "ping", "keys", "shares", "upload", "confirm", "unmask")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    UNMASK_FIELD_NUMBER: _ClassVar[int]
    attempt: bytes
    challenge: Challenge
    welcome: Empty
    roster: Signed
    model: Model
    ping: Empty
    keys: Start
    shares: Cohort
    upload: ByIndex
    confirm: Survivors
    unmask: ByIndex
    def __init__(self, attempt: _Optional[bytes] = ..., challenge: _Optional[_Union[Challenge, _Mapping]] = ..., welcome: _Optional[_Union[Empty, _Mapping]] = ..., roster: _Optional[_Union[Signed, _Mapping]] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., ping: _Optional[_Union[Empty, _Mapping]] = ..., keys: _Optional[_Union[Start, _Mapping]] = ..., shares: _Optional[_Union[Cohort, _Mapping]] = ..., upload: _Optional[_Union[ByIndex, _Mapping]] = ..., confirm: _Optional[_Union[Survivors, _Mapping]] = ..., unmask: _Optional[_Union[ByIndex, _Mapping]] = ...) -> None: ...

class FromCamera(_message.Message):
    __slots__ = ("attempt", "hello", "ping", "keys", "shares", "upload", "confirm", "unmask", "decline")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    UNMASK_FIELD_NUMBER: _ClassVar[int]
    DECLINE_FIELD_NUMBER: _ClassVar[int]
    attempt: bytes
    hello: Signed
    ping: Empty
    keys: Keys
    shares: ByIndex
    upload: Upload
    confirm: bytes
    unmask: ByIndex
    decline: str
    def __init__(self, attempt: _Optional[bytes] = ..., hello: _Optional[_Union[Signed, _Mapping]] = ..., ping: _Optional[_Union[Empty, _Mapping]] = ..., keys: _Optional[_Union[Keys, _Mapping]] = ..., shares: _Optional[_Union[ByIndex, _Mapping]] = ..., upload: _Optional[_Union[Upload, _Mapping]] = ..., confirm: _Optional[bytes] = ..., unmask: _Optional[_Union[ByIndex, _Mapping]] = ..., decline: _Optional[str] = ...) -> None: ...

class Rollback(_message.Message):
    __slots__ = ("trunk", "version")
    TRUNK_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    trunk: str
    version: int
    def __init__(self, trunk: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("nonce", "roster", "status", "start", "rollback")
    NONCE_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ROLLBACK_FIELD_NUMBER: _ClassVar[int]
    nonce: bytes
    roster: Signed
    status: Empty
    start: Empty
    rollback: Rollback
    def __init__(self, nonce: _Optional[bytes] = ..., roster: _Optional[_Union[Signed, _Mapping]] = ..., status: _Optional[_Union[Empty, _Mapping]] = ..., start: _Optional[_Union[Empty, _Mapping]] = ..., rollback: _Optional[_Union[Rollback, _Mapping]] = ...) -> None: ...

class ToOwner(_message.Message):
    __slots__ = ("challenge", "result")
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    challenge: Challenge
    result: str
    def __init__(self, challenge: _Optional[_Union[Challenge, _Mapping]] = ..., result: _Optional[str] = ...) -> None: ...
