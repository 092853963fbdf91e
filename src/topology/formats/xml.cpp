#include "topology/formats/xml.hpp"

#include <pugixml.hpp>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdlib>

#include "topology/formats/files.hpp"

namespace braid::topology {
namespace {

// NCCL refuses a file that exceeds either.
constexpr size_t kMaxWrittenText = 254;
constexpr size_t kMaxWrittenAttributes = 16;

bool isControl(char letter) { return static_cast<uint8_t>(letter) < 0x20 || letter == 0x7f; }

std::string lowerCase(std::string_view name) {
  std::string result(name);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return result;
}

/// pugixml could read UTF-16 itself, but lines are counted, and NCCL's slips mended, before it sees the text.
std::string toUtf8(std::string content) {
  if (content.size() >= 2) {
    const bool isLittle = content.starts_with("\xff\xfe") || (content[0] != 0 && content[1] == 0);
    const bool isBig = content.starts_with("\xfe\xff") || (content[0] == 0 && content[1] != 0);
    if (isLittle || isBig) {
      std::wstring wide;
      for (size_t at = 0; at + 1 < content.size(); at += 2) {
        const int unit = static_cast<uint8_t>(content[at + (isBig ? 0 : 1)]) << 8 |
                         static_cast<uint8_t>(content[at + (isBig ? 1 : 0)]);
        const bool endsPair = (unit & 0xfc00) == 0xdc00 && !wide.empty() && (wide.back() & ~0x3ff) == 0xd800;
        if (endsPair) {
          wide.back() = 0x10000 + ((wide.back() & 0x3ff) << 10) + (unit & 0x3ff);
        } else {
          wide.push_back(unit);
        }
      }
      content = pugi::as_utf8(wide);
    }
  }
  if (content.starts_with("\xef\xbb\xbf")) content.erase(0, 3);
  return content;
}

class XmlReader {
 public:
  XmlReader(std::string content, const std::string& file)
      : content_(toUtf8(std::move(content))), file_(std::make_shared<std::string>(file)) {}

  XmlElement read(std::string_view root) {
    if (const size_t zero = content_.find('\0'); zero != std::string::npos) reject(zero, "this is not a text file");
    scan();
    pugi::xml_document document;
    const auto result = document.load_buffer(content_.data(), content_.size(),
                                             pugi::parse_default | pugi::parse_fragment, pugi::encoding_utf8);
    if (!result) reject(result.offset, explain(result));
    XmlElement top{.file = file_, .line = 1};
    convertChildren(document, top, 1);
    if (top.children.empty()) top.reject(text("the file holds no <{}> element", root));
    const auto isRoot = [&](const XmlElement& element) { return element.name == root; };
    const auto found = std::ranges::find_if(top.children, isRoot);
    if (found == top.children.end()) {
      top.children.front().reject(text("expected <{}>, not <{}>", root, printable(top.children.front().name)));
    }
    if (const auto second = std::find_if(std::next(found), top.children.end(), isRoot); second != top.children.end()) {
      second->reject(text("a second <{}>; a file may hold only one", root));
    }
    if (found->integer("version", 0, INT32_MAX).value_or(1) != 1) {
      found->reject(text("version {} is unknown; expected 1", found->get("version")));
    }
    return std::move(*found);
  }

 private:
  /// Quick for offsets that rise.
  int lineAt(size_t offset) {
    offset = std::min(offset, content_.size());
    if (offset < counted_) std::tie(counted_, line_) = std::pair(0, 1);
    for (; counted_ < offset; ++counted_) {
      const char letter = content_[counted_];
      if (letter == '\n' || (letter == '\r' && content_[counted_ + 1] != '\n')) ++line_;
    }
    return line_;
  }

  [[noreturn]] void reject(size_t offset, std::string_view problem) {
    XmlElement{.file = file_, .line = lineAt(offset)}.reject(problem);
  }

  std::string explain(const pugi::xml_parse_result& result) {
    if (result.status == pugi::status_bad_attribute) return "an attribute is not of the form name=\"value\"";
    if (result.status != pugi::status_end_element_mismatch) return lowerCase(result.description());
    if (mismatch_.empty()) return "a closing tag matches no open element";
    return mismatch_;
  }

  [[nodiscard]] std::string_view nameAt(size_t at) const {
    return std::string_view(content_).substr(at, content_.find_first_of(" \t\r\n/<>", at) - at);
  }

  /// Enforces the limits before anything is built, and notes which element a mismatch leaves open.
  void scan() {
    std::vector<size_t> open;
    int elements = 0;
    const auto noteUnclosed = [&](std::string_view where) {
      if (!mismatch_.empty()) return;
      mismatch_ = text("<{}> of line {} is not closed {}", printable(nameAt(open.back())), lineAt(open.back()), where);
    };
    for (size_t at = content_.find('<'); at < content_.size(); at = content_.find('<', at)) {
      const size_t name = at + 1;
      if (content_.compare(name, 3, "!--") == 0) {
        at = content_.find("-->", name + 3);
      } else if (content_[name] == '?' || content_[name] == '!') {
        at = content_.find('>', name);
      } else if (content_[name] == '/') {
        if (open.empty()) return;
        const std::string_view closed = nameAt(name + 1);
        if (closed != nameAt(open.back())) noteUnclosed(text("before </{}>", printable(closed)));
        open.pop_back();
        at = name;
      } else {
        if (++elements > kMaxXmlElements) reject(at, text("more than {} elements", kMaxXmlElements));
        if (open.size() == kMaxXmlDepth) reject(at, text("elements nest more than {} levels deep", kMaxXmlDepth));
        at = mendTag(name + nameAt(name).size());
        if (at >= content_.size() || content_[at - 1] != '/') open.push_back(name);
      }
    }
    if (!open.empty()) noteUnclosed("when the file ends");
  }

  /// Blanks the nameless attributes, ="", that NCCL writes. Returns where the tag ends.
  size_t mendTag(size_t at) {
    bool hasName = false;
    for (; at < content_.size() && content_[at] != '>' && content_[at] != '<'; ++at) {
      const char letter = content_[at];
      if (letter == '=' && !hasName && (content_.compare(at, 3, "=\"\"") == 0 || content_.compare(at, 3, "=''") == 0)) {
        std::fill_n(&content_[at], 3, ' ');
      } else if (letter == '"' || letter == '\'') {
        const size_t end = content_.find(letter, at + 1);
        // No value spans lines, so the slip is reported where it is, and not where the next quote happens to be.
        if (end == std::string::npos ||
            std::string_view(content_).substr(at, end - at).find('\n') != std::string::npos) {
          reject(at, "a value lacks its opening or closing quote");
        }
        at = end;
        hasName = false;
      } else if (static_cast<uint8_t>(letter) > ' ') {
        hasName = true;
      }
    }
    return at;
  }

  void convertChildren(const pugi::xml_node& parent, XmlElement& into, int depth) {
    for (const pugi::xml_node& node : parent.children()) {
      const auto offset = static_cast<size_t>(node.offset_debug());
      if (node.type() != pugi::node_element) {
        reject(content_.find_first_not_of(" \t\r\n", offset),
               text("stray text \"{}\"; only tags and comments are allowed", printable(trim(node.value()))));
      }
      if (depth > kMaxXmlDepth) reject(offset, text("elements nest more than {} levels deep", kMaxXmlDepth));
      XmlElement& element = into.add(lowerCase(node.name()));
      element.file = file_;
      element.line = lineAt(offset);
      for (const pugi::xml_attribute& attribute : node.attributes()) {
        element.attributes.emplace_back(lowerCase(attribute.name()), attribute.value());
      }
      convertChildren(node, element, depth + 1);
    }
  }

  std::string content_;
  std::shared_ptr<const std::string> file_;
  std::string mismatch_;
  size_t counted_ = 0;
  int line_ = 1;
};

void format(const XmlElement& element, size_t indent, std::string& out) {
  out.append(indent, ' ').append("<").append(element.name);
  size_t written = 0;
  for (const auto& [key, value] : element.attributes) {
    const std::string escaped = escapeMarkup(value);
    if (key.size() > kMaxWrittenText || escaped.size() > kMaxWrittenText || ++written > kMaxWrittenAttributes) continue;
    out += text(" {}=\"{}\"", key, escaped);
  }
  out += element.children.empty() ? "/>\n" : ">\n";
  if (element.children.empty()) return;
  for (const XmlElement& child : element.children) format(child, indent + 2, out);
  out.append(indent, ' ').append(text("</{}>\n", element.name));
}

}  // namespace

bool XmlElement::has(std::string_view key) const {
  return std::ranges::any_of(attributes, [&](const auto& attribute) { return attribute.first == key; });
}

std::string_view XmlElement::get(std::string_view key) const {
  for (const auto& [candidate, value] : attributes) {
    if (candidate == key) return trim(value);
  }
  return {};
}

std::optional<int64_t> XmlElement::integer(std::string_view key, int64_t least, int64_t most, int base) const {
  if (!has(key)) return std::nullopt;
  const std::string value(get(key));
  char* end = nullptr;
  errno = 0;
  const int64_t number = std::strtoll(value.c_str(), &end, base);
  const std::string_view rest = end;
  const bool isWhole = rest.empty() || (rest[0] == '.' && rest.find_first_not_of('0', 1) == std::string_view::npos);
  if (errno != 0 || !isWhole || number < least || number > most) {
    reject(text("<{}> has {}=\"{}\"; expected a whole number from {} to {}", name, key, printable(value), least, most));
  }
  return number;
}

uint64_t XmlElement::bits(std::string_view key) const {
  return std::strtoull(std::string(get(key)).c_str(), nullptr, 16);
}

bool XmlElement::hasChild(std::string_view childName) const {
  return std::ranges::any_of(children, [&](const XmlElement& child) { return child.name == childName; });
}

void XmlElement::set(std::string_view key, std::string value) {
  const auto found = std::ranges::find_if(attributes, [&](const auto& attribute) { return attribute.first == key; });
  if (found == attributes.end()) {
    attributes.emplace_back(key, std::move(value));
  } else {
    found->second = std::move(value);
  }
}

void XmlElement::setIfMissing(std::string_view key, std::string value) {
  if (!has(key)) attributes.emplace_back(key, std::move(value));
}

XmlElement& XmlElement::add(std::string childName) {
  return children.emplace_back(XmlElement{.name = std::move(childName)});
}

std::string XmlElement::locate(std::string_view problem) const {
  return file ? text("{}:{}: {}", *file, line, problem) : text("the discovered topology: {}", problem);
}

void XmlElement::reject(std::string_view problem) const { throw Error(ncclInvalidArgument, locate(problem)); }

XmlElement parseXml(std::string content, const std::string& file, std::string_view root) {
  if (content.size() > kMaxXmlBytes) {
    fail(ncclInvalidArgument, "{}: the file is larger than the limit of {}", file, formatBytes(kMaxXmlBytes));
  }
  return XmlReader(std::move(content), file).read(root);
}

XmlElement readXml(const std::string& path, std::string_view root) {
  return parseXml(readFile(path, kMaxXmlBytes + 1), path, root);
}

std::string formatXml(const XmlElement& root) {
  std::string out;
  format(root, 0, out);
  return out;
}

std::string escapeMarkup(std::string_view value) {
  std::string result;
  for (const char letter : value) {
    if (isControl(letter)) {
      result += ' ';
    } else if (std::string_view("&<>\"'").find(letter) != std::string_view::npos) {
      result += text("&#{};", int{letter});
    } else {
      result += letter;
    }
  }
  return result;
}

std::string printable(std::string_view value, size_t longest) {
  std::string result;
  while (!value.empty() && result.size() < longest) {
    const auto length = static_cast<size_t>(std::max(std::countl_one(static_cast<uint8_t>(value[0])), 1));
    const std::string_view letter = value.substr(0, length);
    const bool isValid =
        length == 1 ? static_cast<uint8_t>(value[0]) < 0x80 && !isControl(value[0])
                    : length <= 4 && letter.size() == length && std::ranges::all_of(letter.substr(1), continuesLetter);
    result += isValid ? letter : "?";
    value.remove_prefix(isValid ? length : 1);
  }
  return value.empty() ? result : result + "...";
}

}  // namespace braid::topology
