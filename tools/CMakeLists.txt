foreach(tool mod-opt mod-compile mod-run)
  file(GLOB sources CONFIGURE_DEPENDS ${tool}/*.cpp)
  add_executable(${tool} ${sources})
  target_link_libraries(${tool} PRIVATE ModCompiler)
  target_precompile_headers(${tool} REUSE_FROM ModCompiler)
endforeach()

find_package(Python3 COMPONENTS Interpreter)
configure_file(mod-fit/mod-fit.in ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/mod-fit @ONLY)
