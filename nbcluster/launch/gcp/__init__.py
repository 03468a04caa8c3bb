"""Google Cloud: GKE and Vertex AI."""
