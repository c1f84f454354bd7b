// Splits PTX text into tokens.

#ifndef MOD_EMULATOR_PTX_LEXER_H
#define MOD_EMULATOR_PTX_LEXER_H

#include "Error.h"

namespace emu {

/// A token is a string, one punctuation mark, or a word. Words include their
/// dots, so `ld.global.f32` is one. The token after the last is empty.
class Lexer {
public:
  explicit Lexer(std::string_view text) : rest(text) { advance(); }

  std::string_view peek() const { return token; }
  /// The line of the token consumed last.
  uint32_t line() const { return consumedLine; }

  std::string_view next();
  bool accept(std::string_view expected);
  void expect(std::string_view expected);
  /// Drops the tokens that share a line with the one consumed last.
  void skipLine();

  bool atNumber() const;
  uint64_t integer();

private:
  void advance();
  void skipBlanks();

  std::string_view rest, token;
  uint32_t tokenLine = 1, consumedLine = 1;
};

template <typename... Parts>
[[noreturn]] void reject(const Parts &...parts) {
  fail(CUDA_ERROR_INVALID_PTX, parts...);
}

/// Reads all of `digits`, or rejects the module.
uint64_t parseDigits(std::string_view digits, int base);

} // namespace emu

#endif // MOD_EMULATOR_PTX_LEXER_H
