// Splits PTX text into tokens.

#include "Ptx/Lexer.h"

#include <algorithm>
#include <cctype>
#include <charconv>

using namespace emu;

static bool isWordCharacter(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '$' ||
         c == '%' || c == '.';
}

void Lexer::skipBlanks() {
  while (!rest.empty()) {
    size_t length = 1;
    if (rest.starts_with("//")) {
      length = std::min(rest.find('\n'), rest.size());
    } else if (rest.starts_with("/*")) {
      length = rest.find("*/", 2);
      if (length == std::string_view::npos)
        reject("unterminated comment");
      length += 2;
    } else if (!std::isspace(static_cast<unsigned char>(rest[0]))) {
      return;
    }
    tokenLine += std::count(rest.begin(), rest.begin() + length, '\n');
    rest.remove_prefix(length);
  }
}

void Lexer::advance() {
  skipBlanks();
  size_t length = 0;
  if (rest.starts_with('"')) {
    length = rest.find('"', 1);
    if (length == std::string_view::npos)
      reject("unterminated string");
    ++length;
  } else {
    while (length < rest.size()) {
      if (isWordCharacter(rest[length]))
        ++length;
      else if (rest.substr(length).starts_with("::"))
        length += 2;
      else
        break;
    }
  }
  token = rest.substr(0, std::max<size_t>(length, 1));
  rest.remove_prefix(token.size());
}

std::string_view Lexer::next() {
  if (token.empty())
    reject("unexpected end of text");
  std::string_view result = token;
  consumedLine = tokenLine;
  advance();
  return result;
}

bool Lexer::accept(std::string_view expected) {
  if (token != expected)
    return false;
  next();
  return true;
}

void Lexer::expect(std::string_view expected) {
  if (std::string_view found = next(); found != expected)
    reject("expected '", expected, "', found '", found, "'");
}

void Lexer::skipLine() {
  while (!token.empty() && tokenLine == consumedLine)
    advance();
}

bool Lexer::atNumber() const {
  return token == "-" ||
         (!token.empty() && std::isdigit(static_cast<unsigned char>(token[0])));
}

uint64_t emu::parseDigits(std::string_view digits, int base) {
  uint64_t value = 0;
  const char *first = digits.data(), *last = first + digits.size();
  auto [end, error] = std::from_chars(first, last, value, base);
  if (error != std::errc() || end != last)
    reject("expected a number, found '", digits, "'");
  return value;
}

uint64_t Lexer::integer() {
  bool negative = accept("-");
  std::string_view digits = next();
  if (digits.ends_with('U'))
    digits.remove_suffix(1);
  int base = digits.starts_with('0') ? 8 : 10;
  if (digits.starts_with("0x") || digits.starts_with("0X") ||
      digits.starts_with("0b")) {
    base = digits[1] == 'b' ? 2 : 16;
    digits.remove_prefix(2);
  }
  uint64_t value = parseDigits(digits, base);
  return negative ? -value : value;
}
