# ModOnnxSchema: classes for ONNX's messages, which distributions ship only as a shared library.
find_file(ONNX_SCHEMA onnx/onnx.proto REQUIRED)
set(folder ${PROJECT_BINARY_DIR}/schema)

# The importer takes any message, and reads newer fields as unknown ones, which needs the full runtime.
file(READ ${ONNX_SCHEMA} schema)
string(REPLACE "option optimize_for = LITE_RUNTIME;" "option optimize_for = SPEED;" schema "${schema}")
file(CONFIGURE OUTPUT ${folder}/onnx.proto CONTENT "${schema}" @ONLY)
add_custom_command(OUTPUT ${folder}/onnx.pb.cc ${folder}/onnx.pb.h
                   COMMAND protobuf::protoc --proto_path=${folder} --cpp_out=${folder} onnx.proto
                   DEPENDS ${folder}/onnx.proto)

add_library(ModOnnxSchema OBJECT ${folder}/onnx.pb.cc)
target_include_directories(ModOnnxSchema SYSTEM PUBLIC ${folder} ${Protobuf_INCLUDE_DIRS})
