// The calibration that the daemon has estimated from the people it has seen.

import { requestJson } from "./api.js";
import { html } from "./dom.js";
import { formatNumber, toSentence } from "./format.js";

/** Return a panel that loads the estimate, passes its grid to `onGrid`, and offers `onAccept`. */
export function buildEstimatePanel(camera, onGrid, onAccept) {
  const container = html("div", { class: "estimate" });
  const showEstimate = ({ message, disagreement, calibration, area_uncertainty: uncertainty, grid }) => {
    const heightText = formatNumber(calibration?.camera_height_m, 1);
    const children = [
      disagreement && html("p", { class: "warning", "data-level": "busy" }, toSentence(disagreement)),
      html("p", { class: "hint" }, `Automatic calibration: ${message}.`),
      calibration && [
        html(
          "p",
          {},
          `The camera is about ${heightText} m up, and areas are within ±${formatNumber(100 * uncertainty)}%. `,
          "Each square of the grid should be 1 m wide.",
        ),
        html("button", { type: "button", class: "primary", onclick: () => onAccept(calibration) }, "Accept estimate"),
      ],
    ];
    container.replaceChildren(...children.flat().filter(Boolean));
    onGrid(grid);
  };
  requestJson(`api/cameras/${camera}/floor-estimate`)
    .then(showEstimate)
    .catch((error) => container.replaceChildren(html("p", { class: "hint" }, error.message)));
  return container;
}
