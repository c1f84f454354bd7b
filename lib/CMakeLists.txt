# The runtime goes into every compiled library, and uses neither MLIR nor LLVM.
file(GLOB sources CONFIGURE_DEPENDS Runtime/*.cpp)
add_library(ModRuntime STATIC ${sources})
set_target_properties(ModRuntime PROPERTIES POSITION_INDEPENDENT_CODE ON
                      CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_compile_options(ModRuntime PRIVATE -O2)

# The compiler carries the runtime and its header, so it is all that users need.
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/Embedded.s)
set(runtime ${CMAKE_CURRENT_BINARY_DIR}/libModRuntime.a)
set(header ${PROJECT_SOURCE_DIR}/include/mod/Runtime/mod_runtime.h)
configure_file(Pipelines/Embedded.s.in ${embedded} @ONLY)
add_custom_command(OUTPUT Embedded.o COMMAND ${CMAKE_C_COMPILER} -c ${embedded}
                   DEPENDS ${embedded} ModRuntime ${header})

find_library(LLD_ELF lldELF HINTS ${LLVM_LIBRARY_DIR} REQUIRED)
find_library(LLD_COMMON lldCommon HINTS ${LLVM_LIBRARY_DIR} REQUIRED)

# The compiler is one library, so that all of it shares one precompiled header.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS
     Support/*.cpp Dialect/*.cpp Autodiff/*.cpp Onnx/*.cpp Codegen/*.cpp Pipelines/*.cpp)
add_library(ModCompiler STATIC ${sources} Embedded.o)
add_dependencies(ModCompiler ModGenerated)
target_precompile_headers(ModCompiler PRIVATE ${PROJECT_SOURCE_DIR}/cmake/Precompiled.h)
target_compile_features(ModCompiler INTERFACE cxx_std_20)
target_compile_definitions(ModCompiler PUBLIC MOD_VERSION="${PROJECT_VERSION}")
target_link_libraries(ModCompiler PUBLIC MLIR LLVM
                      PRIVATE onnx_proto protobuf::libprotobuf ${LLD_ELF} ${LLD_COMMON} z zstd)
