// Sphinx's own weights, with the pages about the project itself after those for its users.
var Scorer = {
  objNameMatch: 11, objPartialMatch: 6, objPrio: { 0: 15, 1: 5, 2: -5 }, objPrioDefault: 0,
  title: 15, partialTitle: 7, term: 5, partialTerm: 2,
  score: ([page, , , , score]) =>
    /^(CHANGELOG|docs\/(architecture|conformance|pipeline))$/.test(page) ? score - 4 : score,
};
