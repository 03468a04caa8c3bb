import { LabIcon } from "@jupyterlab/ui-components";

export const clusterIcon = new LabIcon({
  name: "nbcluster:cluster",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16">
    <g class="jp-icon3" fill="#616161">
      <circle cx="12" cy="5.5" r="3.5"/>
      <circle cx="5" cy="18" r="3.5"/>
      <circle cx="19" cy="18" r="3.5"/>
    </g>
    <path class="jp-icon3" d="M12 5.5 5 18h14z" fill="none" stroke="#616161" stroke-width="1.6"
      style="fill: none"/>
  </svg>`,
});
