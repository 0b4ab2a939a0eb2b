"""The fields that covan reads of XLA's `xplane.proto`, `hlo.proto` and `xla_data.proto`."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "name=number:type". A star marks a repeated one.
_MESSAGES = {
    "XSpace": "planes=1:XPlane* errors=2:bytes* warnings=3:bytes* hostnames=4:bytes*",
    "XPlane": """name=2:bytes lines=3:XLine* event_metadata=4:EventEntry*
        stat_metadata=5:StatEntry*""",
    "EventEntry": "key=1:int64 value=2:XEventMetadata",
    "StatEntry": "key=1:int64 value=2:XStatMetadata",
    # Events and stats stay packed until they are read, which keeps a large trace small.
    "XLine": "name=2:bytes timestamp_ns=3:int64 events=4:bytes*",
    "XEvent": "metadata_id=1:int64 offset_ps=2:int64 duration_ps=3:int64 stats=4:bytes*",
    "XStat": """metadata_id=1:int64 uint64_value=3:uint64
        int64_value=4:int64 str_value=5:bytes bytes_value=6:bytes ref_value=7:uint64""",
    "XEventMetadata": "name=2:bytes stats=5:bytes*",
    "XStatMetadata": "name=2:bytes",
    "HloProto": "module=1:Module",
    "Module": """name=1:string computations=3:Computation* entry_computation_id=6:int64
        stack_frame_index=17:StackFrameIndex""",
    "StackFrameIndex": """file_names=1:string* function_names=2:string*
        file_locations=3:FileLocation* stack_frames=4:StackFrame*""",
    "FileLocation": "file_name_id=1:int32 function_name_id=2:int32 line=3:int32 column=4:int32",
    "StackFrame": "file_location_id=1:int32 parent_frame_id=2:int32",
    "Computation": "name=1:string instructions=2:Instruction* id=5:int64 root_id=6:int64",
    "Instruction": """name=1:string opcode=2:string shape=3:Shape metadata=7:OpMetadata
        parameter_number=9:int64 fusion_kind=11:string tuple_index=13:int64 dimensions=14:int64*
        window=15:Window convolution=16:ConvolutionDimensions
        slice_dimensions=17:SliceDimension* dynamic_slice_sizes=20:int64* padding=21:Padding
        custom_call_target=28:string gather=33:Gather slice_sizes=34:int64* scatter=48:Scatter
        feature_group_count=50:int64 batch_group_count=58:int64
        dot=30:DotDimensions id=35:int64 operand_ids=36:int64*
        called_computation_ids=38:int64* backend_config=43:bytes""",
    "Shape": "element_type=2:int32 dimensions=3:int64* tuple_shapes=4:Shape* layout=5:Layout",
    "Layout": "minor_to_major=1:int64*",
    "OpMetadata": """op_name=2:string source_file=3:string source_line=4:int32
        deduplicated_name=12:string stack_frame_id=15:int32""",
    "Window": "dimensions=1:WindowDimension*",
    "WindowDimension": """size=1:int64 stride=2:int64 low=3:int64 high=4:int64 rhs_dilate=5:int64
        lhs_dilate=6:int64""",
    "Padding": "dimensions=1:PaddingDimension*",
    "PaddingDimension": "low=1:int64 high=2:int64 interior=3:int64",
    "Gather": """offset_dims=1:int64* collapsed_slice_dims=2:int64* start_index_map=3:int64*
        index_vector_dim=4:int64 operand_batching_dims=5:int64*
        start_indices_batching_dims=6:int64*""",
    "Scatter": """update_window_dims=1:int64* inserted_window_dims=2:int64*
        scatter_dims_to_operand_dims=3:int64* index_vector_dim=4:int64 input_batching_dims=5:int64*
        scatter_indices_batching_dims=6:int64*""",
    "ConvolutionDimensions": """kernel_input_feature=3:int64 kernel_output_feature=4:int64
        kernel_spatial=6:int64* input_batch=7:int64 input_feature=8:int64 output_batch=9:int64
        output_feature=10:int64 input_spatial=11:int64* output_spatial=12:int64*""",
    "SliceDimension": "start=1:int64 limit=2:int64 stride=3:int64",
    "DotDimensions": """lhs_contracting_dims=1:int64* rhs_contracting_dims=2:int64*
        lhs_batch_dims=3:int64* rhs_batch_dims=4:int64*""",
}


def message_classes(package: str, messages: dict[str, str]) -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name=package, package=package, syntax="proto2")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for written in fields.split():
            field_name, number, kind = written.rstrip("*").replace(":", "=").split("=")
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if written.endswith("*") else field.LABEL_OPTIONAL
            if kind in messages:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    described = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {
        name: message_factory.GetMessageClass(message)
        for name, message in described.message_types_by_name.items()
    }


CLASSES = message_classes("xla", _MESSAGES)
XSpace, XEvent, XStat, HloProto = (
    CLASSES[name] for name in ("XSpace", "XEvent", "XStat", "HloProto")
)
