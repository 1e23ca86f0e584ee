"""Plays XLA's part in a call to the CUDA handler, with the structs of its c_api.h in ctypes."""

import ctypes
import dataclasses
from ctypes import CFUNCTYPE, POINTER, addressof, c_char_p, c_int, c_int64, c_size_t, c_void_p

from jaxtorch_prim import _native

F32, S32, S4 = 11, 4, 21
UNKNOWN, NOT_FOUND, FAILED_PRECONDITION = 2, 5, 9
_METADATA_EXTENSION, _EXECUTE_STAGE, _BUFFER, _STRING = 1, 3, 1, 4
# Positions in XLA_FFI_Api's table of functions.
_ERROR_CREATE, _STREAM_GET, _DEVICE_ORDINAL_GET, _TABLE_SIZE = 0, 4, 17, 18
_CONTEXT = 0xC0DE


def _struct(**fields):
    """Nearly every struct starts with its size and a pointer to extensions."""
    header = {"struct_size": c_size_t, "extension_start": c_void_p}
    return type("Struct", (ctypes.Structure,), {"_fields_": list((header | fields).items())})


class ByteSpan(ctypes.Structure):
    _fields_ = (("ptr", c_char_p), ("len", c_size_t))


Version = _struct(major=c_int, minor=c_int)
Api = _struct(version=Version, internal=c_void_p, functions=c_void_p * _TABLE_SIZE)
Buffer = _struct(dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
Buffers = _struct(size=c_int64, types=POINTER(c_int), items=POINTER(c_void_p))
Attributes = _struct(
    size=c_int64, types=POINTER(c_int), names=POINTER(c_void_p), values=POINTER(c_void_p)
)
Frame = _struct(
    api=POINTER(Api),
    context=c_void_p,
    stage=c_int,
    operands=Buffers,
    results=Buffers,
    attributes=Attributes,
    future=c_void_p,
)
ErrorArgs = _struct(message=c_char_p, code=c_int)
StreamArgs = _struct(context=c_void_p, value=c_void_p)
DeviceArgs = _struct(context=c_void_p, value=ctypes.c_int32)


class Metadata(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("version", Version),
        ("traits", ctypes.c_uint32),
        ("state_type", c_int64),
    )


class MetadataExtension(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(Metadata)),
    )


@dataclasses.dataclass
class Error:
    code: int
    message: str


# Like XLA, this calls with the GIL released.
_execute = CFUNCTYPE(c_void_p, POINTER(Frame))(
    ("jaxtorch_prim_cuda_execute", ctypes.CDLL(_native.__file__))
)


def address(function):
    return ctypes.cast(function, c_void_p).value


def handler_address():
    return address(_execute)


def buffer(data, *shape, dtype=F32):
    return Buffer(dtype=dtype, data=data, rank=len(shape), dims=(c_int64 * len(shape))(*shape))


def query_metadata():
    """Nothing in the frame is set but the extension, and every trait starts switched on."""
    metadata = Metadata(traits=0xFFFFFFFF)
    extension = MetadataExtension(type=_METADATA_EXTENSION, metadata=ctypes.pointer(metadata))
    assert _execute(Frame(extension_start=addressof(extension))) is None
    return metadata


def call(key, operands=(), results=(), *, stream, device):
    """Returns None or an Error. An Error as `stream` or `device` is XLA's answer for that."""
    errors = []

    def fail(error):
        errors.append(error)
        return len(errors)

    @CFUNCTYPE(c_void_p, POINTER(ErrorArgs))
    def create_error(args):
        return fail(Error(args.contents.code, args.contents.message.decode()))

    def getter(struct, value):
        @CFUNCTYPE(c_void_p, POINTER(struct))
        def get(args):
            if args.contents.context != _CONTEXT or not args.contents.struct_size:
                return fail(Error(UNKNOWN, "malformed request"))
            if isinstance(value, Error):
                return fail(value)
            args.contents.value = value
            return None

        return get

    functions = {
        _ERROR_CREATE: create_error,
        _STREAM_GET: getter(StreamArgs, stream),
        _DEVICE_ORDINAL_GET: getter(DeviceArgs, device),
    }
    api = Api()
    for position, function in functions.items():
        api.functions[position] = address(function)
    names, values = _spans("key", "name"), _spans(key, "probe")
    frame = Frame(
        api=ctypes.pointer(api),
        context=_CONTEXT,
        stage=_EXECUTE_STAGE,
        operands=_buffers(operands),
        results=_buffers(results),
        attributes=Attributes(
            size=2, types=_tags(_STRING, 2), names=_pointers(names), values=_pointers(values)
        ),
    )
    handle = _execute(frame)
    return errors[handle - 1] if handle else None


def _spans(*texts):
    # XLA's strings end by their length, and need not be followed by a zero.
    return [ByteSpan(text.encode() + b"###", len(text.encode())) for text in texts]


def _tags(tag, count):
    return (c_int * count)(*[tag] * count)


def _pointers(structs):
    return (c_void_p * len(structs))(*map(addressof, structs))


def _buffers(buffers):
    return Buffers(size=len(buffers), types=_tags(_BUFFER, len(buffers)), items=_pointers(buffers))
