// NCCL's XML files as a tree of elements. Reading takes both what NCCL writes, which is not always XML, and what an
// editor makes of it. Writing keeps to the subset that NCCL reads.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "base/error.hpp"

namespace braid::topology {

constexpr size_t kMaxXmlBytes = size_t{16} << 20;
constexpr int kMaxXmlDepth = 64;
constexpr int kMaxXmlElements = 100000;

struct XmlElement {
  std::string name;
  std::vector<std::pair<std::string, std::string>> attributes;
  std::list<XmlElement> children;
  std::shared_ptr<const std::string> file;  ///< Null if no file held it.
  int line = 0;

  [[nodiscard]] bool has(std::string_view key) const;
  /// Empty if missing.
  [[nodiscard]] std::string_view get(std::string_view key) const;
  /// By C's rules if `base` is 0, and 0 if empty. Throws if it is no whole number in the range.
  [[nodiscard]] std::optional<int64_t> integer(std::string_view key, int64_t least, int64_t most, int base = 0) const;
  /// Bits in hexadecimal, and 0 if missing.
  [[nodiscard]] uint64_t bits(std::string_view key) const;
  [[nodiscard]] bool hasChild(std::string_view childName) const;

  void set(std::string_view key, std::string value);
  void setIfMissing(std::string_view key, std::string value);
  XmlElement& add(std::string childName);

  /// As in "topo.xml:12: `problem`".
  [[nodiscard]] std::string locate(std::string_view problem) const;
  [[noreturn]] void reject(std::string_view problem) const;
};

/// Calls `visit` on an element and then on all below it.
template <class Tree, class Visit>
void forEachElement(Tree& element, const Visit& visit) {
  visit(element);
  for (auto& child : element.children) forEachElement(child, visit);
}

/// Returns the top element called `root`. An error names `file`, the line and the cause.
XmlElement parseXml(std::string content, const std::string& file, std::string_view root);
XmlElement readXml(const std::string& path, std::string_view root);
std::string formatXml(const XmlElement& root);

/// Whether a byte of UTF-8 is not the first of its letter.
inline bool continuesLetter(char byte) { return (static_cast<uint8_t>(byte) & 0xc0) == 0x80; }

/// Safe as the text or a quoted attribute of XML and HTML.
std::string escapeMarkup(std::string_view value);
/// Valid UTF-8 without control characters, cut short after about `longest` bytes.
std::string printable(std::string_view value, size_t longest = 80);

}  // namespace braid::topology
