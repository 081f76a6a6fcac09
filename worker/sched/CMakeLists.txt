sfi_library(sfi_sched
  SOURCES admission.cc copy_finder.cc draft_odds.cc drafter.cc fairness.cc offer.cc planning.cc prefill.cc scheduler.cc sequence.cc
          speculation.cc step_costs.cc
  PUBLIC sfi_kv sfi_step)
