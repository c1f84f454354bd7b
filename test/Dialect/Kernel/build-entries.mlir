// DEFINE: %{decoder} = mod-opt %S/../Mod/decode.mlir --kernel-attach-target="target=sm_80 precision=bf16"
// DEFINE: %{error} = 2>&1 | FileCheck %s --check-prefix=ERROR
// ERROR: error: {{.*}}[[TEXT]]

// RUN: %{decoder} --kernel-prepare-model=decode --kernel-build-entries=decode | FileCheck %s --check-prefix=DECODE
// DECODE: func @run({{.+}} {nn.entry = #nn.entry<run>}
// DECODE: nn.attention
// DECODE: func @prefill({{.+}}tensor<0xbf16> {nn.name = "mod.memory"}{{.+}} nn.entry = #nn.entry<prefill>}
// DECODE: func @step({{.+}}caches = [<width = 16>]>, nn.entry = #nn.entry<step>}
// DECODE-NOT: func @

// RUN: %{decoder} --kernel-prepare-model=train=w -o %t.mlir
// RUN: mod-opt %t.mlir --kernel-prepare-model=train=w* --kernel-build-entries=train | FileCheck %s --check-prefix=TRAIN
// TRAIN: func @run({{.+}}nn.name = "w.grad"{{.+}} {nn.entry = #nn.entry<training>}
// RUN: not mod-opt %t.mlir --kernel-prepare-model=train=v %{error} -DTEXT="the model has gradients already"
// RUN: not %{decoder} --kernel-build-entries=train %{error} -DTEXT="the model has no gradients; use --mod-grad first"

// RUN: not %{decoder} --kernel-build-entries --kernel-build-entries=decode %{error} -DTEXT="option '--decode': the IR has been lowered without it"
// RUN: not %{decoder} --kernel-build-entries --kernel-build-entries=train %{error} -DTEXT="option '--train': the IR has been lowered without it"

// RUN: not mod-opt %s --kernel-fuse %{error} -DTEXT="a merged decoder needs --kernel-build-entries first"
// RUN: mod-opt %s --kernel-prepare-model --kernel-build-entries | FileCheck %s --check-prefix=MERGED --implicit-check-not=unused
// MERGED:      func @run({{.+}} {nn.entry = #nn.entry<run>}
// MERGED-NEXT:   nn.map neg
// MERGED:      func @run.cached({{.+}} {nn.entry = #nn.entry<cached if "use_cache">}
// MERGED-NEXT:   nn.map abs
!x = tensor<4xf32>
func.func @main(%x: !x, %flag: tensor<1xi1> {nn.name = "use_cache"}) -> !x {
  %y = nn.map neg %x : (!x) -> !x
  return %y : !x
}
func.func private @unused()
module attributes {mod.condition = "use_cache"} {
  func.func @main(%x: !x, %flag: tensor<1xi1> {nn.name = "use_cache"}) -> !x {
    %y = nn.map abs %x : (!x) -> !x
    return %y : !x
  }
}
