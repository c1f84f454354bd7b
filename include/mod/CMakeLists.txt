add_custom_target(ModGenerated)

# Generates a dialect's ops, attributes and passes from Dialect/<name>/*.td, and
# their reference pages, which docs/reference holds a copy of.
function(mod_add_dialect name)
  string(TOLOWER ${name} prefix)
  set(base Dialect/${name}/${name})
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/Dialect/${name}
       ${CMAKE_CURRENT_BINARY_DIR}/reference)

  set(LLVM_TARGET_DEFINITIONS ${base}Ops.td)
  mlir_tablegen(${base}Dialect.h.inc -gen-dialect-decls -dialect=${prefix})
  mlir_tablegen(${base}Dialect.cpp.inc -gen-dialect-defs -dialect=${prefix})
  mlir_tablegen(${base}Ops.h.inc -gen-op-decls)
  mlir_tablegen(${base}Ops.cpp.inc -gen-op-defs)
  mlir_tablegen(reference/${prefix}-dialect.md -gen-dialect-doc -dialect=${prefix})
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${base}Attrs.td)
    set(LLVM_TARGET_DEFINITIONS ${base}Attrs.td)
    mlir_tablegen(${base}Enums.h.inc -gen-enum-decls)
    mlir_tablegen(${base}Enums.cpp.inc -gen-enum-defs)
    mlir_tablegen(${base}Attrs.h.inc -gen-attrdef-decls -attrdefs-dialect=${prefix})
    mlir_tablegen(${base}Attrs.cpp.inc -gen-attrdef-defs -attrdefs-dialect=${prefix})
  endif()
  set(LLVM_TARGET_DEFINITIONS Dialect/${name}/Passes.td)
  mlir_tablegen(Dialect/${name}/Passes.h.inc -gen-pass-decls -name ${name})
  mlir_tablegen(reference/${prefix}-passes.md -gen-pass-doc)

  add_public_tablegen_target(Mod${name}Generated)
  add_dependencies(ModGenerated Mod${name}Generated)
endfunction()

mod_add_dialect(NN)
mod_add_dialect(Mod)
mod_add_dialect(Kernel)

set(LLVM_TARGET_DEFINITIONS Autodiff/Autodiff.td)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/Autodiff)
mlir_tablegen(Autodiff/Differentiable.h.inc -gen-op-interface-decls)
mlir_tablegen(Autodiff/Differentiable.cpp.inc -gen-op-interface-defs)
mlir_tablegen(Autodiff/Passes.h.inc -gen-pass-decls -name Autodiff)
mlir_tablegen(reference/autodiff-passes.md -gen-pass-doc)
add_public_tablegen_target(ModAutodiffGenerated)
add_dependencies(ModGenerated ModAutodiffGenerated)
