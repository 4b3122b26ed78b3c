from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Piece(_message.Message):
    __slots__ = ("payload_size", "data")
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    payload_size: int
    data: bytes
    def __init__(self, payload_size: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class CardPlace(_message.Message):
    __slots__ = ("start", "size", "new_segment_bytes")
    START_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    NEW_SEGMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    start: int
    size: int
    new_segment_bytes: int
    def __init__(self, start: _Optional[int] = ..., size: _Optional[int] = ..., new_segment_bytes: _Optional[int] = ...) -> None: ...

class Field(_message.Message):
    __slots__ = ("path", "dtype", "shape", "offset", "encoding", "listed", "blocks", "card_offset")
    class Encoding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ENCODING_DENSE: _ClassVar[Field.Encoding]
        ENCODING_NEXT: _ClassVar[Field.Encoding]
    ENCODING_DENSE: Field.Encoding
    ENCODING_NEXT: Field.Encoding
    PATH_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    LISTED_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CARD_OFFSET_FIELD_NUMBER: _ClassVar[int]
    path: _containers.RepeatedScalarFieldContainer[str]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    offset: int
    encoding: Field.Encoding
    listed: int
    blocks: int
    card_offset: int
    def __init__(self, path: _Optional[_Iterable[str]] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ..., encoding: _Optional[_Union[Field.Encoding, str]] = ..., listed: _Optional[int] = ..., blocks: _Optional[int] = ..., card_offset: _Optional[int] = ...) -> None: ...

class Envelope(_message.Message):
    __slots__ = ("fields", "state", "info", "sources")
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    state: _containers.RepeatedCompositeFieldContainer[Field]
    info: _containers.RepeatedCompositeFieldContainer[Field]
    sources: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ..., state: _Optional[_Iterable[_Union[Field, _Mapping]]] = ..., info: _Optional[_Iterable[_Union[Field, _Mapping]]] = ..., sources: _Optional[_Iterable[str]] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("open", "chunk", "want_credit", "leave", "bundle", "piece")
    class Open(_message.Message):
        __slots__ = ("writer_id", "tables", "policy", "name", "resumes", "answered", "version", "env_failures")
        WRITER_ID_FIELD_NUMBER: _ClassVar[int]
        TABLES_FIELD_NUMBER: _ClassVar[int]
        POLICY_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        RESUMES_FIELD_NUMBER: _ClassVar[int]
        ANSWERED_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        ENV_FAILURES_FIELD_NUMBER: _ClassVar[int]
        writer_id: str
        tables: _containers.RepeatedScalarFieldContainer[str]
        policy: str
        name: str
        resumes: bool
        answered: int
        version: int
        env_failures: int
        def __init__(self, writer_id: _Optional[str] = ..., tables: _Optional[_Iterable[str]] = ..., policy: _Optional[str] = ..., name: _Optional[str] = ..., resumes: bool = ..., answered: _Optional[int] = ..., version: _Optional[int] = ..., env_failures: _Optional[int] = ...) -> None: ...
    class Chunk(_message.Message):
        __slots__ = ("sequence", "version", "envelope", "in_doubt", "logged", "card", "first_versions")
        class LoggedEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: WriteRequest.Total
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[WriteRequest.Total, _Mapping]] = ...) -> None: ...
        SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        ENVELOPE_FIELD_NUMBER: _ClassVar[int]
        IN_DOUBT_FIELD_NUMBER: _ClassVar[int]
        LOGGED_FIELD_NUMBER: _ClassVar[int]
        CARD_FIELD_NUMBER: _ClassVar[int]
        FIRST_VERSIONS_FIELD_NUMBER: _ClassVar[int]
        sequence: int
        version: int
        envelope: Envelope
        in_doubt: bool
        logged: _containers.MessageMap[str, WriteRequest.Total]
        card: CardPlace
        first_versions: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, sequence: _Optional[int] = ..., version: _Optional[int] = ..., envelope: _Optional[_Union[Envelope, _Mapping]] = ..., in_doubt: bool = ..., logged: _Optional[_Mapping[str, WriteRequest.Total]] = ..., card: _Optional[_Union[CardPlace, _Mapping]] = ..., first_versions: _Optional[_Iterable[int]] = ...) -> None: ...
    class Total(_message.Message):
        __slots__ = ("sum", "samples")
        SUM_FIELD_NUMBER: _ClassVar[int]
        SAMPLES_FIELD_NUMBER: _ClassVar[int]
        sum: float
        samples: int
        def __init__(self, sum: _Optional[float] = ..., samples: _Optional[int] = ...) -> None: ...
    class Leave(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class WantCredit(_message.Message):
        __slots__ = ("lanes", "length", "after_sequence")
        LANES_FIELD_NUMBER: _ClassVar[int]
        LENGTH_FIELD_NUMBER: _ClassVar[int]
        AFTER_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        lanes: int
        length: int
        after_sequence: int
        def __init__(self, lanes: _Optional[int] = ..., length: _Optional[int] = ..., after_sequence: _Optional[int] = ...) -> None: ...
    OPEN_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    WANT_CREDIT_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    open: WriteRequest.Open
    chunk: WriteRequest.Chunk
    want_credit: WriteRequest.WantCredit
    leave: WriteRequest.Leave
    bundle: _containers.RepeatedCompositeFieldContainer[WriteRequest]
    piece: Piece
    def __init__(self, open: _Optional[_Union[WriteRequest.Open, _Mapping]] = ..., chunk: _Optional[_Union[WriteRequest.Chunk, _Mapping]] = ..., want_credit: _Optional[_Union[WriteRequest.WantCredit, _Mapping]] = ..., leave: _Optional[_Union[WriteRequest.Leave, _Mapping]] = ..., bundle: _Optional[_Iterable[_Union[WriteRequest, _Mapping]]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ...) -> None: ...

class WriteResponse(_message.Message):
    __slots__ = ("opened", "ack", "refusal", "credit", "finished", "notice", "piece")
    class Opened(_message.Message):
        __slots__ = ("last_sequence", "specs", "refusals", "lineage", "limits", "compress", "card")
        class SpecsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: Envelope
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Envelope, _Mapping]] = ...) -> None: ...
        class LimitsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: int
            def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
        LAST_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        SPECS_FIELD_NUMBER: _ClassVar[int]
        REFUSALS_FIELD_NUMBER: _ClassVar[int]
        LINEAGE_FIELD_NUMBER: _ClassVar[int]
        LIMITS_FIELD_NUMBER: _ClassVar[int]
        COMPRESS_FIELD_NUMBER: _ClassVar[int]
        CARD_FIELD_NUMBER: _ClassVar[int]
        last_sequence: int
        specs: _containers.MessageMap[str, Envelope]
        refusals: _containers.RepeatedCompositeFieldContainer[WriteResponse.Refusal]
        lineage: int
        limits: _containers.ScalarMap[str, int]
        compress: WriteResponse.Names
        card: str
        def __init__(self, last_sequence: _Optional[int] = ..., specs: _Optional[_Mapping[str, Envelope]] = ..., refusals: _Optional[_Iterable[_Union[WriteResponse.Refusal, _Mapping]]] = ..., lineage: _Optional[int] = ..., limits: _Optional[_Mapping[str, int]] = ..., compress: _Optional[_Union[WriteResponse.Names, _Mapping]] = ..., card: _Optional[str] = ...) -> None: ...
    class Names(_message.Message):
        __slots__ = ("names",)
        NAMES_FIELD_NUMBER: _ClassVar[int]
        names: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...
    class Ack(_message.Message):
        __slots__ = ("sequence",)
        SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        sequence: int
        def __init__(self, sequence: _Optional[int] = ...) -> None: ...
    class Refusal(_message.Message):
        __slots__ = ("sequence", "reason", "run_finished")
        SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        REASON_FIELD_NUMBER: _ClassVar[int]
        RUN_FINISHED_FIELD_NUMBER: _ClassVar[int]
        sequence: int
        reason: str
        run_finished: bool
        def __init__(self, sequence: _Optional[int] = ..., reason: _Optional[str] = ..., run_finished: bool = ...) -> None: ...
    class Credit(_message.Message):
        __slots__ = ("length", "version")
        LENGTH_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        length: int
        version: int
        def __init__(self, length: _Optional[int] = ..., version: _Optional[int] = ...) -> None: ...
    class Finished(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Notice(_message.Message):
        __slots__ = ("text",)
        TEXT_FIELD_NUMBER: _ClassVar[int]
        text: str
        def __init__(self, text: _Optional[str] = ...) -> None: ...
    OPENED_FIELD_NUMBER: _ClassVar[int]
    ACK_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    opened: WriteResponse.Opened
    ack: WriteResponse.Ack
    refusal: WriteResponse.Refusal
    credit: WriteResponse.Credit
    finished: WriteResponse.Finished
    notice: WriteResponse.Notice
    piece: Piece
    def __init__(self, opened: _Optional[_Union[WriteResponse.Opened, _Mapping]] = ..., ack: _Optional[_Union[WriteResponse.Ack, _Mapping]] = ..., refusal: _Optional[_Union[WriteResponse.Refusal, _Mapping]] = ..., credit: _Optional[_Union[WriteResponse.Credit, _Mapping]] = ..., finished: _Optional[_Union[WriteResponse.Finished, _Mapping]] = ..., notice: _Optional[_Union[WriteResponse.Notice, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ("open", "ack", "want", "rewind", "leave", "update", "follow_status", "part", "elsewhere", "published", "bundle")
    class Open(_message.Message):
        __slots__ = ("protocol", "table", "size", "length", "fields", "shares", "beta", "transitions", "prefetch", "uncompressed", "seat", "sampler_id", "call", "used_through", "in_parts", "card")
        PROTOCOL_FIELD_NUMBER: _ClassVar[int]
        TABLE_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        LENGTH_FIELD_NUMBER: _ClassVar[int]
        FIELDS_FIELD_NUMBER: _ClassVar[int]
        SHARES_FIELD_NUMBER: _ClassVar[int]
        BETA_FIELD_NUMBER: _ClassVar[int]
        TRANSITIONS_FIELD_NUMBER: _ClassVar[int]
        PREFETCH_FIELD_NUMBER: _ClassVar[int]
        UNCOMPRESSED_FIELD_NUMBER: _ClassVar[int]
        SEAT_FIELD_NUMBER: _ClassVar[int]
        SAMPLER_ID_FIELD_NUMBER: _ClassVar[int]
        CALL_FIELD_NUMBER: _ClassVar[int]
        USED_THROUGH_FIELD_NUMBER: _ClassVar[int]
        IN_PARTS_FIELD_NUMBER: _ClassVar[int]
        CARD_FIELD_NUMBER: _ClassVar[int]
        protocol: int
        table: str
        size: int
        length: int
        fields: _containers.RepeatedScalarFieldContainer[str]
        shares: SampleRequest.Shares
        beta: float
        transitions: bool
        prefetch: int
        uncompressed: bool
        seat: SampleRequest.Seat
        sampler_id: str
        call: int
        used_through: int
        in_parts: bool
        card: str
        def __init__(self, protocol: _Optional[int] = ..., table: _Optional[str] = ..., size: _Optional[int] = ..., length: _Optional[int] = ..., fields: _Optional[_Iterable[str]] = ..., shares: _Optional[_Union[SampleRequest.Shares, _Mapping]] = ..., beta: _Optional[float] = ..., transitions: bool = ..., prefetch: _Optional[int] = ..., uncompressed: bool = ..., seat: _Optional[_Union[SampleRequest.Seat, _Mapping]] = ..., sampler_id: _Optional[str] = ..., call: _Optional[int] = ..., used_through: _Optional[int] = ..., in_parts: bool = ..., card: _Optional[str] = ...) -> None: ...
    class Seat(_message.Message):
        __slots__ = ("group", "rank", "world_size")
        GROUP_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
        group: str
        rank: int
        world_size: int
        def __init__(self, group: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ...) -> None: ...
    class Shares(_message.Message):
        __slots__ = ("by_source",)
        class BySourceEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: float
            def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
        BY_SOURCE_FIELD_NUMBER: _ClassVar[int]
        by_source: _containers.ScalarMap[str, float]
        def __init__(self, by_source: _Optional[_Mapping[str, float]] = ...) -> None: ...
    class Ack(_message.Message):
        __slots__ = ("batch", "waited_seconds")
        BATCH_FIELD_NUMBER: _ClassVar[int]
        WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
        batch: int
        waited_seconds: float
        def __init__(self, batch: _Optional[int] = ..., waited_seconds: _Optional[float] = ...) -> None: ...
    class Want(_message.Message):
        __slots__ = ("batch", "gives_up")
        BATCH_FIELD_NUMBER: _ClassVar[int]
        GIVES_UP_FIELD_NUMBER: _ClassVar[int]
        batch: int
        gives_up: bool
        def __init__(self, batch: _Optional[int] = ..., gives_up: bool = ...) -> None: ...
    class Rewind(_message.Message):
        __slots__ = ("batch",)
        BATCH_FIELD_NUMBER: _ClassVar[int]
        batch: int
        def __init__(self, batch: _Optional[int] = ...) -> None: ...
    class Leave(_message.Message):
        __slots__ = ("batch",)
        BATCH_FIELD_NUMBER: _ClassVar[int]
        batch: int
        def __init__(self, batch: _Optional[int] = ...) -> None: ...
    class Update(_message.Message):
        __slots__ = ("keys", "priorities")
        KEYS_FIELD_NUMBER: _ClassVar[int]
        PRIORITIES_FIELD_NUMBER: _ClassVar[int]
        keys: bytes
        priorities: bytes
        def __init__(self, keys: _Optional[bytes] = ..., priorities: _Optional[bytes] = ...) -> None: ...
    class FollowStatus(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Part(_message.Message):
        __slots__ = ("counts", "shift")
        COUNTS_FIELD_NUMBER: _ClassVar[int]
        SHIFT_FIELD_NUMBER: _ClassVar[int]
        counts: _containers.RepeatedScalarFieldContainer[int]
        shift: float
        def __init__(self, counts: _Optional[_Iterable[int]] = ..., shift: _Optional[float] = ...) -> None: ...
    class Elsewhere(_message.Message):
        __slots__ = ("spare", "lacking", "highest")
        SPARE_FIELD_NUMBER: _ClassVar[int]
        LACKING_FIELD_NUMBER: _ClassVar[int]
        HIGHEST_FIELD_NUMBER: _ClassVar[int]
        spare: float
        lacking: float
        highest: float
        def __init__(self, spare: _Optional[float] = ..., lacking: _Optional[float] = ..., highest: _Optional[float] = ...) -> None: ...
    OPEN_FIELD_NUMBER: _ClassVar[int]
    ACK_FIELD_NUMBER: _ClassVar[int]
    WANT_FIELD_NUMBER: _ClassVar[int]
    REWIND_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_STATUS_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    open: SampleRequest.Open
    ack: SampleRequest.Ack
    want: SampleRequest.Want
    rewind: SampleRequest.Rewind
    leave: SampleRequest.Leave
    update: SampleRequest.Update
    follow_status: SampleRequest.FollowStatus
    part: SampleRequest.Part
    elsewhere: SampleRequest.Elsewhere
    published: int
    bundle: _containers.RepeatedCompositeFieldContainer[SampleRequest]
    def __init__(self, open: _Optional[_Union[SampleRequest.Open, _Mapping]] = ..., ack: _Optional[_Union[SampleRequest.Ack, _Mapping]] = ..., want: _Optional[_Union[SampleRequest.Want, _Mapping]] = ..., rewind: _Optional[_Union[SampleRequest.Rewind, _Mapping]] = ..., leave: _Optional[_Union[SampleRequest.Leave, _Mapping]] = ..., update: _Optional[_Union[SampleRequest.Update, _Mapping]] = ..., follow_status: _Optional[_Union[SampleRequest.FollowStatus, _Mapping]] = ..., part: _Optional[_Union[SampleRequest.Part, _Mapping]] = ..., elsewhere: _Optional[_Union[SampleRequest.Elsewhere, _Mapping]] = ..., published: _Optional[int] = ..., bundle: _Optional[_Iterable[_Union[SampleRequest, _Mapping]]] = ...) -> None: ...

class TopPrioritiesRequest(_message.Message):
    __slots__ = ("table", "count", "fields", "uncompressed")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    UNCOMPRESSED_FIELD_NUMBER: _ClassVar[int]
    table: str
    count: int
    fields: _containers.RepeatedScalarFieldContainer[str]
    uncompressed: bool
    def __init__(self, table: _Optional[str] = ..., count: _Optional[int] = ..., fields: _Optional[_Iterable[str]] = ..., uncompressed: bool = ...) -> None: ...

class SampleResponse(_message.Message):
    __slots__ = ("opened", "batch", "version", "waiting", "rewind_wanted", "rewound", "status", "stock", "piece")
    class Opened(_message.Message):
        __slots__ = ("protocol", "table", "serves_once", "used_through")
        PROTOCOL_FIELD_NUMBER: _ClassVar[int]
        TABLE_FIELD_NUMBER: _ClassVar[int]
        SERVES_ONCE_FIELD_NUMBER: _ClassVar[int]
        USED_THROUGH_FIELD_NUMBER: _ClassVar[int]
        protocol: int
        table: TableDescription
        serves_once: bool
        used_through: int
        def __init__(self, protocol: _Optional[int] = ..., table: _Optional[_Union[TableDescription, _Mapping]] = ..., serves_once: bool = ..., used_through: _Optional[int] = ...) -> None: ...
    class Batch(_message.Message):
        __slots__ = ("number", "envelope", "oldest_version", "card")
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        ENVELOPE_FIELD_NUMBER: _ClassVar[int]
        OLDEST_VERSION_FIELD_NUMBER: _ClassVar[int]
        CARD_FIELD_NUMBER: _ClassVar[int]
        number: int
        envelope: Envelope
        oldest_version: int
        card: CardPlace
        def __init__(self, number: _Optional[int] = ..., envelope: _Optional[_Union[Envelope, _Mapping]] = ..., oldest_version: _Optional[int] = ..., card: _Optional[_Union[CardPlace, _Mapping]] = ...) -> None: ...
    class Version(_message.Message):
        __slots__ = ("version",)
        VERSION_FIELD_NUMBER: _ClassVar[int]
        version: int
        def __init__(self, version: _Optional[int] = ...) -> None: ...
    class Waiting(_message.Message):
        __slots__ = ("reason",)
        REASON_FIELD_NUMBER: _ClassVar[int]
        reason: str
        def __init__(self, reason: _Optional[str] = ...) -> None: ...
    class RewindWanted(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Rewound(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Stock(_message.Message):
        __slots__ = ("formed", "spare", "tolerance", "lacking", "lanes", "masses", "wanted", "highest", "finished")
        FORMED_FIELD_NUMBER: _ClassVar[int]
        SPARE_FIELD_NUMBER: _ClassVar[int]
        TOLERANCE_FIELD_NUMBER: _ClassVar[int]
        LACKING_FIELD_NUMBER: _ClassVar[int]
        LANES_FIELD_NUMBER: _ClassVar[int]
        MASSES_FIELD_NUMBER: _ClassVar[int]
        WANTED_FIELD_NUMBER: _ClassVar[int]
        HIGHEST_FIELD_NUMBER: _ClassVar[int]
        FINISHED_FIELD_NUMBER: _ClassVar[int]
        formed: int
        spare: float
        tolerance: float
        lacking: float
        lanes: int
        masses: _containers.RepeatedScalarFieldContainer[float]
        wanted: _containers.RepeatedScalarFieldContainer[int]
        highest: float
        finished: bool
        def __init__(self, formed: _Optional[int] = ..., spare: _Optional[float] = ..., tolerance: _Optional[float] = ..., lacking: _Optional[float] = ..., lanes: _Optional[int] = ..., masses: _Optional[_Iterable[float]] = ..., wanted: _Optional[_Iterable[int]] = ..., highest: _Optional[float] = ..., finished: bool = ...) -> None: ...
    OPENED_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    REWIND_WANTED_FIELD_NUMBER: _ClassVar[int]
    REWOUND_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    STOCK_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    opened: SampleResponse.Opened
    batch: SampleResponse.Batch
    version: SampleResponse.Version
    waiting: SampleResponse.Waiting
    rewind_wanted: SampleResponse.RewindWanted
    rewound: SampleResponse.Rewound
    status: Status
    stock: SampleResponse.Stock
    piece: Piece
    def __init__(self, opened: _Optional[_Union[SampleResponse.Opened, _Mapping]] = ..., batch: _Optional[_Union[SampleResponse.Batch, _Mapping]] = ..., version: _Optional[_Union[SampleResponse.Version, _Mapping]] = ..., waiting: _Optional[_Union[SampleResponse.Waiting, _Mapping]] = ..., rewind_wanted: _Optional[_Union[SampleResponse.RewindWanted, _Mapping]] = ..., rewound: _Optional[_Union[SampleResponse.Rewound, _Mapping]] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., stock: _Optional[_Union[SampleResponse.Stock, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ...) -> None: ...

class UpdateFieldsRequest(_message.Message):
    __slots__ = ("table", "envelope", "piece")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    ENVELOPE_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    table: str
    envelope: Envelope
    piece: Piece
    def __init__(self, table: _Optional[str] = ..., envelope: _Optional[_Union[Envelope, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ...) -> None: ...

class UpdateFieldsResponse(_message.Message):
    __slots__ = ("stale",)
    STALE_FIELD_NUMBER: _ClassVar[int]
    stale: int
    def __init__(self, stale: _Optional[int] = ...) -> None: ...

class ReadEpisodesRequest(_message.Message):
    __slots__ = ("table", "fields", "uncompressed")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    UNCOMPRESSED_FIELD_NUMBER: _ClassVar[int]
    table: str
    fields: _containers.RepeatedScalarFieldContainer[str]
    uncompressed: bool
    def __init__(self, table: _Optional[str] = ..., fields: _Optional[_Iterable[str]] = ..., uncompressed: bool = ...) -> None: ...

class TableRequest(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class ClearTableResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TableDescription(_message.Message):
    __slots__ = ("settings", "spec", "dataset")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    settings: str
    spec: Envelope
    dataset: str
    def __init__(self, settings: _Optional[str] = ..., spec: _Optional[_Union[Envelope, _Mapping]] = ..., dataset: _Optional[str] = ...) -> None: ...

class PublishRequest(_message.Message):
    __slots__ = ("name", "publisher_id", "sequence", "after_version", "resumes", "version", "is_last", "piece")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PUBLISHER_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    AFTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    RESUMES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    name: str
    publisher_id: str
    sequence: int
    after_version: int
    resumes: bool
    version: int
    is_last: bool
    piece: Piece
    def __init__(self, name: _Optional[str] = ..., publisher_id: _Optional[str] = ..., sequence: _Optional[int] = ..., after_version: _Optional[int] = ..., resumes: bool = ..., version: _Optional[int] = ..., is_last: bool = ..., piece: _Optional[_Union[Piece, _Mapping]] = ...) -> None: ...

class PublishResponse(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class WatchPolicyRequest(_message.Message):
    __slots__ = ("name", "after_version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    AFTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    after_version: int
    def __init__(self, name: _Optional[str] = ..., after_version: _Optional[int] = ...) -> None: ...

class WatchPolicyResponse(_message.Message):
    __slots__ = ("version", "piece")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    version: int
    piece: Piece
    def __init__(self, version: _Optional[int] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("settings", "spaces", "finished", "environment", "fingerprint")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SPACES_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    settings: bytes
    spaces: bytes
    finished: bool
    environment: Environment
    fingerprint: str
    def __init__(self, settings: _Optional[bytes] = ..., spaces: _Optional[bytes] = ..., finished: bool = ..., environment: _Optional[_Union[Environment, _Mapping]] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class Environment(_message.Message):
    __slots__ = ("id", "version", "config_hash", "runner", "lanes", "workers")
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CONFIG_HASH_FIELD_NUMBER: _ClassVar[int]
    RUNNER_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    id: str
    version: str
    config_hash: int
    runner: str
    lanes: int
    workers: int
    def __init__(self, id: _Optional[str] = ..., version: _Optional[str] = ..., config_hash: _Optional[int] = ..., runner: _Optional[str] = ..., lanes: _Optional[int] = ..., workers: _Optional[int] = ...) -> None: ...

class WatchRunRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReserveSeedsRequest(_message.Message):
    __slots__ = ("count", "at_least")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    AT_LEAST_FIELD_NUMBER: _ClassVar[int]
    count: int
    at_least: int
    def __init__(self, count: _Optional[int] = ..., at_least: _Optional[int] = ...) -> None: ...

class ReserveSeedsResponse(_message.Message):
    __slots__ = ("first",)
    FIRST_FIELD_NUMBER: _ClassVar[int]
    first: int
    def __init__(self, first: _Optional[int] = ...) -> None: ...

class TakeSnapshotRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TakeSnapshotResponse(_message.Message):
    __slots__ = ("path",)
    PATH_FIELD_NUMBER: _ClassVar[int]
    path: str
    def __init__(self, path: _Optional[str] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ("brief", "take_ticket", "with_episodes")
    BRIEF_FIELD_NUMBER: _ClassVar[int]
    TAKE_TICKET_FIELD_NUMBER: _ClassVar[int]
    WITH_EPISODES_FIELD_NUMBER: _ClassVar[int]
    brief: bool
    take_ticket: bool
    with_episodes: bool
    def __init__(self, brief: bool = ..., take_ticket: bool = ..., with_episodes: bool = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("tables", "policy_versions", "actors", "waiting_actors", "episodes", "mean_return", "finished", "fleet", "busy_seconds", "busy_ratio", "snapshots", "failed_snapshots", "snapshot_age_seconds", "reserved_seeds", "in_flight_bytes", "mean_length", "info", "shard", "ticket", "recent_episodes", "by_policy")
    class Table(_message.Message):
        __slots__ = ("kind", "device", "capacity", "spec_fingerprint", "inserted_steps", "open_steps", "ready_steps", "prefetched_steps", "sampled_steps", "dropped_steps", "credited_steps", "expired_leases", "refused_chunks", "fill_ratio", "policy_lag", "samplers", "writer_blocked_seconds", "sampler_blocked_seconds", "insert_rate", "sample_rate", "writer_blocked_ratio", "sampler_blocked_ratio", "bottleneck", "served_windows", "archive_fill_ratio", "priority_updates", "stale_updates", "limiter_waits", "unscored_windows", "waiting_for", "marked_windows", "stored_bytes", "field_updates", "stale_field_updates", "writer_lanes", "round_trip_seconds", "network_seconds", "shared_memory_samplers")
        class DroppedStepsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: int
            def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
        class ServedWindowsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: int
            def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
        class ArchiveFillRatioEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: float
            def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
        class LimiterWaitsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: int
            def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
        class MarkedWindowsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: int
            def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
        KIND_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        CAPACITY_FIELD_NUMBER: _ClassVar[int]
        SPEC_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
        INSERTED_STEPS_FIELD_NUMBER: _ClassVar[int]
        OPEN_STEPS_FIELD_NUMBER: _ClassVar[int]
        READY_STEPS_FIELD_NUMBER: _ClassVar[int]
        PREFETCHED_STEPS_FIELD_NUMBER: _ClassVar[int]
        SAMPLED_STEPS_FIELD_NUMBER: _ClassVar[int]
        DROPPED_STEPS_FIELD_NUMBER: _ClassVar[int]
        CREDITED_STEPS_FIELD_NUMBER: _ClassVar[int]
        EXPIRED_LEASES_FIELD_NUMBER: _ClassVar[int]
        REFUSED_CHUNKS_FIELD_NUMBER: _ClassVar[int]
        FILL_RATIO_FIELD_NUMBER: _ClassVar[int]
        POLICY_LAG_FIELD_NUMBER: _ClassVar[int]
        SAMPLERS_FIELD_NUMBER: _ClassVar[int]
        WRITER_BLOCKED_SECONDS_FIELD_NUMBER: _ClassVar[int]
        SAMPLER_BLOCKED_SECONDS_FIELD_NUMBER: _ClassVar[int]
        INSERT_RATE_FIELD_NUMBER: _ClassVar[int]
        SAMPLE_RATE_FIELD_NUMBER: _ClassVar[int]
        WRITER_BLOCKED_RATIO_FIELD_NUMBER: _ClassVar[int]
        SAMPLER_BLOCKED_RATIO_FIELD_NUMBER: _ClassVar[int]
        BOTTLENECK_FIELD_NUMBER: _ClassVar[int]
        SERVED_WINDOWS_FIELD_NUMBER: _ClassVar[int]
        ARCHIVE_FILL_RATIO_FIELD_NUMBER: _ClassVar[int]
        PRIORITY_UPDATES_FIELD_NUMBER: _ClassVar[int]
        STALE_UPDATES_FIELD_NUMBER: _ClassVar[int]
        LIMITER_WAITS_FIELD_NUMBER: _ClassVar[int]
        UNSCORED_WINDOWS_FIELD_NUMBER: _ClassVar[int]
        WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
        MARKED_WINDOWS_FIELD_NUMBER: _ClassVar[int]
        STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
        FIELD_UPDATES_FIELD_NUMBER: _ClassVar[int]
        STALE_FIELD_UPDATES_FIELD_NUMBER: _ClassVar[int]
        WRITER_LANES_FIELD_NUMBER: _ClassVar[int]
        ROUND_TRIP_SECONDS_FIELD_NUMBER: _ClassVar[int]
        NETWORK_SECONDS_FIELD_NUMBER: _ClassVar[int]
        SHARED_MEMORY_SAMPLERS_FIELD_NUMBER: _ClassVar[int]
        kind: str
        device: str
        capacity: int
        spec_fingerprint: str
        inserted_steps: int
        open_steps: int
        ready_steps: int
        prefetched_steps: int
        sampled_steps: int
        dropped_steps: _containers.ScalarMap[str, int]
        credited_steps: int
        expired_leases: int
        refused_chunks: int
        fill_ratio: float
        policy_lag: float
        samplers: int
        writer_blocked_seconds: float
        sampler_blocked_seconds: float
        insert_rate: float
        sample_rate: float
        writer_blocked_ratio: float
        sampler_blocked_ratio: float
        bottleneck: str
        served_windows: _containers.ScalarMap[str, int]
        archive_fill_ratio: _containers.ScalarMap[str, float]
        priority_updates: int
        stale_updates: int
        limiter_waits: _containers.ScalarMap[str, int]
        unscored_windows: int
        waiting_for: str
        marked_windows: _containers.ScalarMap[str, int]
        stored_bytes: int
        field_updates: int
        stale_field_updates: int
        writer_lanes: int
        round_trip_seconds: float
        network_seconds: float
        shared_memory_samplers: int
        def __init__(self, kind: _Optional[str] = ..., device: _Optional[str] = ..., capacity: _Optional[int] = ..., spec_fingerprint: _Optional[str] = ..., inserted_steps: _Optional[int] = ..., open_steps: _Optional[int] = ..., ready_steps: _Optional[int] = ..., prefetched_steps: _Optional[int] = ..., sampled_steps: _Optional[int] = ..., dropped_steps: _Optional[_Mapping[str, int]] = ..., credited_steps: _Optional[int] = ..., expired_leases: _Optional[int] = ..., refused_chunks: _Optional[int] = ..., fill_ratio: _Optional[float] = ..., policy_lag: _Optional[float] = ..., samplers: _Optional[int] = ..., writer_blocked_seconds: _Optional[float] = ..., sampler_blocked_seconds: _Optional[float] = ..., insert_rate: _Optional[float] = ..., sample_rate: _Optional[float] = ..., writer_blocked_ratio: _Optional[float] = ..., sampler_blocked_ratio: _Optional[float] = ..., bottleneck: _Optional[str] = ..., served_windows: _Optional[_Mapping[str, int]] = ..., archive_fill_ratio: _Optional[_Mapping[str, float]] = ..., priority_updates: _Optional[int] = ..., stale_updates: _Optional[int] = ..., limiter_waits: _Optional[_Mapping[str, int]] = ..., unscored_windows: _Optional[int] = ..., waiting_for: _Optional[str] = ..., marked_windows: _Optional[_Mapping[str, int]] = ..., stored_bytes: _Optional[int] = ..., field_updates: _Optional[int] = ..., stale_field_updates: _Optional[int] = ..., writer_lanes: _Optional[int] = ..., round_trip_seconds: _Optional[float] = ..., network_seconds: _Optional[float] = ..., shared_memory_samplers: _Optional[int] = ...) -> None: ...
    class Actor(_message.Message):
        __slots__ = ("host", "tables", "lanes", "steps", "policy_version", "waiting_for", "blocked_seconds", "silent_seconds", "step_rate", "blocked_ratio", "env_failures", "shared_memory")
        HOST_FIELD_NUMBER: _ClassVar[int]
        TABLES_FIELD_NUMBER: _ClassVar[int]
        LANES_FIELD_NUMBER: _ClassVar[int]
        STEPS_FIELD_NUMBER: _ClassVar[int]
        POLICY_VERSION_FIELD_NUMBER: _ClassVar[int]
        WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
        BLOCKED_SECONDS_FIELD_NUMBER: _ClassVar[int]
        SILENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
        STEP_RATE_FIELD_NUMBER: _ClassVar[int]
        BLOCKED_RATIO_FIELD_NUMBER: _ClassVar[int]
        ENV_FAILURES_FIELD_NUMBER: _ClassVar[int]
        SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
        host: str
        tables: _containers.RepeatedScalarFieldContainer[str]
        lanes: int
        steps: int
        policy_version: int
        waiting_for: str
        blocked_seconds: float
        silent_seconds: float
        step_rate: float
        blocked_ratio: float
        env_failures: int
        shared_memory: bool
        def __init__(self, host: _Optional[str] = ..., tables: _Optional[_Iterable[str]] = ..., lanes: _Optional[int] = ..., steps: _Optional[int] = ..., policy_version: _Optional[int] = ..., waiting_for: _Optional[str] = ..., blocked_seconds: _Optional[float] = ..., silent_seconds: _Optional[float] = ..., step_rate: _Optional[float] = ..., blocked_ratio: _Optional[float] = ..., env_failures: _Optional[int] = ..., shared_memory: bool = ...) -> None: ...
    class RecentEpisodes(_message.Message):
        __slots__ = ("returns", "lengths")
        RETURNS_FIELD_NUMBER: _ClassVar[int]
        LENGTHS_FIELD_NUMBER: _ClassVar[int]
        returns: _containers.RepeatedScalarFieldContainer[float]
        lengths: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, returns: _Optional[_Iterable[float]] = ..., lengths: _Optional[_Iterable[float]] = ...) -> None: ...
    class Results(_message.Message):
        __slots__ = ("actors", "episodes", "mean_return", "mean_length", "info")
        class InfoEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: float
            def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
        ACTORS_FIELD_NUMBER: _ClassVar[int]
        EPISODES_FIELD_NUMBER: _ClassVar[int]
        MEAN_RETURN_FIELD_NUMBER: _ClassVar[int]
        MEAN_LENGTH_FIELD_NUMBER: _ClassVar[int]
        INFO_FIELD_NUMBER: _ClassVar[int]
        actors: int
        episodes: int
        mean_return: float
        mean_length: float
        info: _containers.ScalarMap[str, float]
        def __init__(self, actors: _Optional[int] = ..., episodes: _Optional[int] = ..., mean_return: _Optional[float] = ..., mean_length: _Optional[float] = ..., info: _Optional[_Mapping[str, float]] = ...) -> None: ...
    class TablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Status.Table
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Status.Table, _Mapping]] = ...) -> None: ...
    class PolicyVersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class FleetEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Status.Actor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Status.Actor, _Mapping]] = ...) -> None: ...
    class InfoEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class ByPolicyEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Status.Results
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Status.Results, _Mapping]] = ...) -> None: ...
    TABLES_FIELD_NUMBER: _ClassVar[int]
    POLICY_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    ACTORS_FIELD_NUMBER: _ClassVar[int]
    WAITING_ACTORS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    MEAN_RETURN_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    FLEET_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BUSY_RATIO_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    FAILED_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESERVED_SEEDS_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEAN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    RECENT_EPISODES_FIELD_NUMBER: _ClassVar[int]
    BY_POLICY_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.MessageMap[str, Status.Table]
    policy_versions: _containers.ScalarMap[str, int]
    actors: int
    waiting_actors: int
    episodes: int
    mean_return: float
    finished: bool
    fleet: _containers.MessageMap[str, Status.Actor]
    busy_seconds: float
    busy_ratio: float
    snapshots: int
    failed_snapshots: int
    snapshot_age_seconds: float
    reserved_seeds: int
    in_flight_bytes: int
    mean_length: float
    info: _containers.ScalarMap[str, float]
    shard: str
    ticket: int
    recent_episodes: Status.RecentEpisodes
    by_policy: _containers.MessageMap[str, Status.Results]
    def __init__(self, tables: _Optional[_Mapping[str, Status.Table]] = ..., policy_versions: _Optional[_Mapping[str, int]] = ..., actors: _Optional[int] = ..., waiting_actors: _Optional[int] = ..., episodes: _Optional[int] = ..., mean_return: _Optional[float] = ..., finished: bool = ..., fleet: _Optional[_Mapping[str, Status.Actor]] = ..., busy_seconds: _Optional[float] = ..., busy_ratio: _Optional[float] = ..., snapshots: _Optional[int] = ..., failed_snapshots: _Optional[int] = ..., snapshot_age_seconds: _Optional[float] = ..., reserved_seeds: _Optional[int] = ..., in_flight_bytes: _Optional[int] = ..., mean_length: _Optional[float] = ..., info: _Optional[_Mapping[str, float]] = ..., shard: _Optional[str] = ..., ticket: _Optional[int] = ..., recent_episodes: _Optional[_Union[Status.RecentEpisodes, _Mapping]] = ..., by_policy: _Optional[_Mapping[str, Status.Results]] = ...) -> None: ...
