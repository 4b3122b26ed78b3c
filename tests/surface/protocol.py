"""Facts about the .proto: its messages, enums and RPCs."""

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from millpond_core.proto import replay_pb2


def facts():
    file = FileDescriptorProto.FromString(replay_pb2.DESCRIPTOR.serialized_pb)
    yield f"proto package {file.package}"
    for message in file.message_type:
        yield from _message_facts(message, message.name)
    for enum in file.enum_type:
        yield from _enum_facts(enum, enum.name)
    for service in file.service:
        for method in service.method:
            request = _stream_of(method.input_type, method.client_streaming)
            response = _stream_of(method.output_type, method.server_streaming)
            yield f"proto rpc {service.name}.{method.name}({request}) returns ({response})"


def _message_facts(message, name):
    yield f"proto message {name}"
    for field in message.field:
        yield f"proto message {name} has {_declaration(field, message)}"
    for nested in message.nested_type:
        yield from _message_facts(nested, f"{name}.{nested.name}")
    for enum in message.enum_type:
        yield from _enum_facts(enum, f"{name}.{enum.name}")


def _declaration(field, message):
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    declaration = f"{field.name} = {field.number}: {field.type_name.lstrip('.') or scalar}"
    if field.label == FieldDescriptorProto.LABEL_REPEATED:
        return f"{declaration}, repeated"
    if field.proto3_optional:
        return f"{declaration}, optional"
    if field.HasField("oneof_index"):
        return f"{declaration}, in oneof {message.oneof_decl[field.oneof_index].name}"
    return declaration


def _enum_facts(enum, name):
    for value in enum.value:
        yield f"proto enum {name} has {value.name} = {value.number}"


def _stream_of(type_name, streaming):
    return f"stream {type_name.lstrip('.')}" if streaming else type_name.lstrip(".")
