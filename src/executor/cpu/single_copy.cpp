#include "executor/cpu/single_copy.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>

#include "algorithm/algorithms.hpp"
#include "algorithm/buffers.hpp"
#include "base/log.hpp"

namespace braid::cpu {

/// It lies in the payload of the slot's first LL128 line, which a Simple slot leaves unused.
struct SingleCopy::Loan {
  enum class State : uint64_t { none, lent, refused, withdrawn };  // NOLINT(performance-enum-size): no padding.

  /// The addresses are the sender's.
  struct Source {
    int32_t process;
    int32_t rank;  ///< Ranks in two PID namespaces can agree in all else.
    const std::byte* piece;
    const Source* self;

    bool operator==(const Source&) const = default;
  };

  State state;
  Source source;
  int cause;  ///< The errno value of a refusal.
};

SingleCopy::SingleCopy(const Connections& connections, LinkEnds& ends)
    : ends_(ends),
      isOn_(connections.machine.hasSingleCopy && !connections.proxy),
      process_(getpid()),
      rank_(connections.rank) {}

bool SingleCopy::suits(const Task& task) {
  // Below this range the system calls cost too much, and beyond it the buffers outgrow the caches.
  constexpr uint64_t kSmallestBlock = 128 * kKiB;
  constexpr uint64_t kLargestBlock = 4 * kMiB;
  const Shape& shape = task.shape;
  return shape.bytes >= kSmallestBlock && shape.bytes <= kLargestBlock && task.protocol == Protocol::simple &&
         isDirect(shape.algorithm) && !hasRoot(shape.collective);
}

SingleCopy::Loan& SingleCopy::loanOf(const Link& link) {
  static_assert(sizeof(Loan) <= cpuFormat(Protocol::ll128).payload);
  return *reinterpret_cast<Loan*>(link.area(Protocol::ll128));
}

bool SingleCopy::keepsPiecesIntact(const Task& task) {
  const Shape& shape = task.shape;
  const Blocks blocks = blocksOf(shape.collective, shape.ranks, true);
  const int64_t distance = distanceOf(task.input, task.output);
  const auto block = static_cast<int64_t>(shape.bytes);
  if (distance >= block * blocks.input || -distance >= block * blocks.output) return true;
  // TwoShot overwrites a piece only with the peer's result for it.
  if (shape.algorithm == Algorithm::twoShot) return distance == 0;
  // In NCCL's in-place form, only the rank's own block is both input and output.
  if (shape.collective == Collective::allGather) return -distance == block * shape.rank;
  return shape.collective == Collective::reduceScatter && distance == block * shape.rank;
}

void SingleCopy::beginCall(const Task& task) {
  // A scaled sum sends its pieces from a work area, which the next piece overwrites.
  lends_ = covers(task) && !wasRefused_ && keepsPiecesIntact(task) && task.reduction.factor == Factor::none;
}

void SingleCopy::endCall() {
  // fetch() confirms each read by an exchange on the same word. If that comes first, its release and this acquire order
  // the read before the caller's next writes to its buffers. If it comes second, it fails.
  for (const LoanOut& loan : out_)
    std::atomic_ref(loanOf(loan.link).state).exchange(Loan::State::withdrawn, std::memory_order_acq_rel);
  out_.clear();
  lends_ = false;
}

bool SingleCopy::offer(const Link& link, std::span<const std::byte> piece) {
  Loan& loan = loanOf(link);
  // The slot is free, so its last loan is back. settle() could no longer tell that once the peer frees the slot again.
  std::erase_if(out_, [&](const LoanOut& earlier) { return &loanOf(earlier.link) == &loan; });
  const bool isLent = lends_ && !piece.empty();
  loan.source = {process_, rank_, piece.data(), &loan.source};
  storeRelaxed(loan.state, isLent ? Loan::State::lent : Loan::State::none);  // The header's release publishes it.
  if (isLent) out_.push_back({link, piece});
  return isLent;
}

Outcome SingleCopy::settle(const Context& context, bool thorough) {
  Outcome worst = Outcome::done;
  std::erase_if(out_, [&](const LoanOut& loan) {
    const Link& link = loan.link;
    // The credit counts freed slots, and may wrap. Until this slot is used again, it is at most a link's length past
    // it.
    const auto isBack = [&] { return loadAcquire(*link.credit) - (link.sequence + 1) < link.slots; };
    const Outcome outcome = ends_.await(link, Direction::out, context, thorough, isBack);
    worst = std::max(worst, outcome);
    if (outcome == Outcome::blocked && loadAcquire(loanOf(link).state) == Loan::State::refused) fillInstead(loan);
    return outcome == Outcome::done;
  });
  return worst;
}

void SingleCopy::fillInstead(const LoanOut& refused) {
  Loan& loan = loanOf(refused.link);
  log::notice("BRAID_SINGLE_COPY is set, but the peer cannot read this rank's buffer: {}. {}", explainErrno(loan.cause),
              "Unset it, or give the ranks one PID namespace and the right to trace each other");
  std::ranges::copy(refused.piece, refused.link.area(Protocol::simple));
  storeRelease(loan.state, Loan::State::none);
  ends_.ring(refused.link);
  wasRefused_ = true;
}

Outcome SingleCopy::borrow(const Step& step, const Context& context, bool thorough) {
  Outcome worst = Outcome::done;
  const auto take = [&](const Link& link, std::span<std::byte> to) {
    worst = std::max(worst, ends_.await(link, Direction::in, context, thorough, [&] { return fetch(link, to); }));
  };
  borrowed_.clear();
  ends_.forEach(step.combine.from, context.channel, Direction::in, [&](const Link& link, int) {
    operand_.resize(std::max<size_t>(operand_.size(), step.combine.bytes));
    take(link, {operand_.data(), step.combine.bytes});
  });
  ends_.forEach(step.collect.ports, context.channel, Direction::in, [&](const Link& link, int i) {
    if (const uint32_t bytes = step.collect.bytesOf(i); bytes > 0)
      take(link, {context.task->output + step.collect.offsetOf(i), bytes});
  });
  return worst;
}

const std::byte* SingleCopy::borrowedFrom(const Link& link) const {
  const auto found = std::ranges::find(borrowed_, &link, &decltype(borrowed_)::value_type::first);
  return found != borrowed_.end() ? found->second : nullptr;
}

/// Returns whether the piece is now at `to`, or in the slot.
bool SingleCopy::fetch(const Link& link, std::span<std::byte> to) {
  Loan& loan = loanOf(link);
  Loan::State state = loadAcquire(loan.state);
  if (state != Loan::State::lent) return state == Loan::State::none;

  // The same system call also reads the loan back from the sender's mapping. A match shows that the process id names
  // the sender, which it does not in another PID namespace, or after the sender's death.
  const Loan::Source source = loan.source;
  Loan::Source echo{};
  const std::array local{iovec{to.data(), to.size()}, iovec{&echo, sizeof echo}};
  const std::array remote{iovec{const_cast<std::byte*>(source.piece), to.size()},
                          iovec{const_cast<Loan::Source*>(source.self), sizeof echo}};
  const int failure = process_vm_readv(source.process, local.data(), 2, remote.data(), 2, 0) < 0 ? errno : EFAULT;
  const bool isRead = echo == source;
  if (!isRead) loan.cause = failure;

  // The exchange is needed even where it changes nothing; see endCall().
  const Loan::State next = isRead ? Loan::State::lent : Loan::State::refused;
  if (!std::atomic_ref(loan.state).compare_exchange_strong(state, next, std::memory_order_acq_rel)) return false;
  if (isRead) {
    borrowed_.emplace_back(&link, to.data());
  } else {
    ends_.ring(link);
  }
  return isRead;
}

}  // namespace braid::cpu
