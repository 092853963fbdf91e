// `braid env`: the settings, as a job started from here would see them.
#pragma once

namespace braid::cli {

/// Lists them all, then warns of misspelt names and throws for a bad value.
void printSettings();

}  // namespace braid::cli
