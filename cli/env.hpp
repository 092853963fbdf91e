// `braid env`: the settings, as a job started from here would see them.
#pragma once

namespace braid::cli {

/// Prints every setting, then warns of misspelt names, and throws if a value is bad.
void printSettings();

}  // namespace braid::cli
