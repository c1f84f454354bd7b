/* Preloaded, this hides all that came after AVX2 from the process's CPUID. */

#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

/* CPUID now faults, so this answers in its place. */
static void answer(int number, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const char *instruction = NULL;
  memcpy((void *)&instruction, &registers[REG_RIP], sizeof instruction);
  if (info->si_code != SI_KERNEL || memcmp(instruction, "\x0f\xa2", 2) != 0) {
    (void)signal(number, SIG_DFL);
    return;
  }
  unsigned leaf = registers[REG_RAX], part = registers[REG_RCX];
  unsigned a = 0, b = 0, c = 0, d = 0;
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
  __cpuid_count(leaf, part, a, b, c, d);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
  if (leaf == 7) {
    b &= part ? 0 : bit_AVX2 | bit_BMI | bit_BMI2;
    a = c = d = 0;
  }
  registers[REG_RAX] = a;
  registers[REG_RBX] = b;
  registers[REG_RCX] = c;
  registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void begin(void) {
  struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, NULL);
  if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0) != 0)
    perror("warning: ONNX Runtime is not limited to AVX2");
}
