// The report of one capture: the verdict and the findings first, then their evidence.

import { sizeSection, slowPathSection } from "./allocator.js";
import { explorer } from "./explorer.js";
import { findingSection, verdictSection } from "./findings.js";
import { clientsSection, memorySection } from "./lines.js";
import { lockSection } from "./locks.js";
import { blockerSection, sessionSection, statementSection, threadSection } from "./requests.js";
import { showPage, warningList } from "./shell.js";

showPage(
  [
    verdictSection(),
    findingSection(),
    warningList(),
    clientsSection(),
    statementSection(),
    sessionSection(),
    threadSection(),
    blockerSection(),
    memorySection(),
    explorer(),
    lockSection(),
    slowPathSection(),
    sizeSection(),
  ],
  [["[ ]", "views"]],
);
