// NCCL's XML files as a tree of elements. The reader accepts what NCCL writes, which is not always well-formed XML, and
// what an editor makes of that. The writer keeps to the subset of XML that NCCL reads.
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
  using Attribute = std::pair<std::string, std::string>;

  std::string name;
  std::vector<Attribute> attributes;
  std::list<XmlElement> children;
  std::shared_ptr<const std::string> file;  ///< The file's name, for errors. Null if discovery made the element.
  int line = 0;

  [[nodiscard]] bool has(std::string_view key) const;
  /// The attribute's value without surrounding blanks; empty if the attribute is missing.
  [[nodiscard]] std::string_view get(std::string_view key) const;
  /// The attribute as an integer: nothing if it is missing, and 0 if it is empty. With `base` 0, a prefix selects the
  /// base as in C. Throws unless the value is a whole number from `least` to `most`.
  [[nodiscard]] std::optional<int64_t> integer(std::string_view key, int64_t least, int64_t most, int base = 0) const;
  /// The attribute as a hexadecimal number; 0 if it is missing.
  [[nodiscard]] uint64_t bits(std::string_view key) const;
  [[nodiscard]] bool hasChild(std::string_view childName) const;

  void set(std::string_view key, std::string value);
  void setIfMissing(std::string_view key, std::string value);
  void erase(std::string_view key);
  XmlElement& add(std::string childName);

  /// Puts the element's file and line before `problem`, as in "topo.xml:12: problem".
  [[nodiscard]] std::string locate(std::string_view problem) const;
  /// Throws ncclInvalidArgument with the text of locate().
  [[noreturn]] void reject(std::string_view problem) const;
};

/// Calls `visit` on an element and then on all its descendants.
template <class Tree, class Visit>
void forEachElement(Tree& element, const Visit& visit) {
  visit(element);
  for (auto& child : element.children) forEachElement(child, visit);
}

/// Returns the top-level element named `root`. Errors give `file`, the line and the cause.
XmlElement parseXml(std::string content, const std::string& file, std::string_view root);
XmlElement readXml(const std::string& path, std::string_view root);
std::string formatXml(const XmlElement& element, size_t indent = 0);

/// Escapes a value for use as text or as a quoted attribute, in XML or HTML.
std::string escapeMarkup(std::string_view value);
/// Makes a file's text safe to print: control characters and invalid UTF-8 become '?', and the result is cut short
/// after about `longest` bytes.
std::string printable(std::string_view value, size_t longest = 80);

}  // namespace braid::topology
