# Checks DriverApi.h against cuda.h, by compiling our constants as assertions
# and our prototypes as redeclarations. Takes HEADER, CUDA_INCLUDE and COMPILER.

file(READ ${HEADER} header)
set(source "#include <cuda.h>\n")

string(REGEX MATCHALL "CU[A-Z_0-9]+ = [0-9]+" constants "${header}")
foreach(constant IN LISTS constants)
  string(REPLACE "=" "==" equation "${constant}")
  string(APPEND source "static_assert(${equation});\n")
endforeach()

string(REGEX MATCHALL "CUresult cu[^)]*\\)" prototypes "${header}")
foreach(prototype IN LISTS prototypes)
  string(REGEX MATCH "cu[A-Za-z0-9_]+" name "${prototype}")
  # cuda.h turns a superseded name into a macro. This one changed only in 12.8,
  # so we export both versions.
  if(NOT name MATCHES "^cuEventElapsedTime")
    string(APPEND source
      "#ifdef ${name}\n#error ${name} is superseded\n#endif\n"
      "static_assert(sizeof(&${name}));\n")
  endif()
  string(APPEND source "extern \"C\" ${prototype};\n")
endforeach()

if(NOT constants OR NOT prototypes)
  message(FATAL_ERROR "found nothing to check in ${HEADER}")
endif()
file(WRITE MatchesCudaHeader.cpp "${source}")
execute_process(
  COMMAND ${COMPILER} -std=c++20 -fsyntax-only -I${CUDA_INCLUDE} MatchesCudaHeader.cpp
  COMMAND_ERROR_IS_FATAL ANY)
