// Single copy between two CPU ranks, under BRAID_SINGLE_COPY. A sender need not copy a piece into its slot: it can lend
// the piece, by giving its address there. The receiver then reads it from the sender's buffer with process_vm_readv,
// which Linux also calls cross-memory attach (CMA). Headers and credits work as for any other slot.
//
// In a call that covers() names, each slot comes with a Loan, whose state is one of these:
//
//   none        the piece is in the slot
//   lent        it is in the sender's buffer, where it stays unchanged until the slot's credit is back
//   refused     the receiver could not read it; the sender then copies it into the slot, and lends in no later call
//   withdrawn   the sender has given up its call, so whatever was read may be wrong
//
// The sender alone chooses whether to lend. It does so only in a call outside any group, which it does not leave until
// its loans are back. Calls with a root are not covered: a broadcast's root may return before its peer has arrived, and
// a loan would make it wait.
#pragma once

#include "executor/cpu/link_ends.hpp"

namespace braid::cpu {

class SingleCopy {
 public:
  SingleCopy(const Connections& connections, LinkEnds& ends);

  /// Whether the task's slots come with loans. Both ranks find the same.
  [[nodiscard]] bool covers(const Task& task) const { return isOn_ && suits(task); }

  // The sender's side.

  /// Lets a lone call lend, if it can, until endCall().
  void beginCall(const Task& task);
  /// Withdraws the loans that are still out, which happens only after an abort or a fault.
  void endCall();
  [[nodiscard]] bool lends() const { return lends_; }
  /// Describes the link's next slot, before its header is stored. If lends(), `piece` must be in the user's buffers.
  /// Returns whether it is lent; otherwise the caller fills the slot.
  bool offer(const Link& link, std::span<const std::byte> piece);
  [[nodiscard]] bool hasLoansOut() const { return !out_.empty(); }
  /// Forgets the loans that are back, and fills the slots of those that were refused. Returns `done` if none is left.
  /// `thorough` is as for LinkEnds::check().
  Outcome settle(const Context& context, bool thorough);

  // The receiver's side.

  /// Reads what is lent to a step whose links are ready: a combine's operand into a buffer of this object, and a
  /// collect's piece straight into the output. It may be repeated until it returns `done`.
  Outcome borrow(const Step& step, const Context& context, bool thorough);
  /// Where the last borrow() has put the link's piece, or null if that is in the slot.
  [[nodiscard]] const std::byte* borrowedFrom(const Link& link) const;

 private:
  struct Loan;

  struct LoanOut {
    Link link;  ///< A copy that stays at the loan's slot.
    std::span<const std::byte> piece;
  };

  static bool suits(const Task& task);
  /// Whether the call writes over no piece that its peer may have yet to read.
  static bool keepsPiecesIntact(const Task& task);
  static Loan& loanOf(const Link& link);
  void fillInstead(const LoanOut& refused);
  bool fetch(const Link& link, std::span<std::byte> to);

  LinkEnds& ends_;
  bool isOn_;
  int32_t process_;
  int32_t rank_;
  bool lends_ = false;
  bool wasRefused_ = false;
  std::vector<LoanOut> out_;
  std::vector<std::byte> operand_;
  std::vector<std::pair<const Link*, const std::byte*>> borrowed_;
};

}  // namespace braid::cpu
