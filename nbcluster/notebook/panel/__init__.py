"""The inline panel that shows and controls a run. Its frontend is in labextension/src/panel."""
