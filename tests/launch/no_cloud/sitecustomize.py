"""On the path of every Python that the cloud tests start, so that none can reach Google.

Looking for credentials fails. Where VERTEX_STAND_IN gives an address, Google's real clients get
a channel to it in place of their own.
"""

import os

import wrapt


@wrapt.when_imported("google.auth")
def _refuse_credentials(auth):
    def default(*arguments, **keywords):
        raise auth.exceptions.DefaultCredentialsError("The tests have no credentials.")

    auth.default = auth._default.default = default


def _redirect(module, name):
    real = getattr(module, name)

    def make(client_options=None):
        import grpc
        from google.auth.credentials import AnonymousCredentials

        if not (address := os.environ.get("VERTEX_STAND_IN")):
            return real(client_options=client_options)
        # The stand-in checks where the client meant to go.
        meant = (client_options or {}).get("api_endpoint", "default")
        options = [("grpc.enable_http_proxy", 0), ("grpc.primary_user_agent", meant)]
        channel = grpc.insecure_channel(address, options)
        transport = real.get_transport_class("grpc")
        return real(transport=transport(channel=channel, credentials=AnonymousCredentials()))

    setattr(module, name, make)


wrapt.register_post_import_hook(
    lambda module: _redirect(module, "JobServiceClient"), "google.cloud.aiplatform_v1"
)
wrapt.register_post_import_hook(
    lambda module: _redirect(module, "ProjectsClient"), "google.cloud.resourcemanager_v3"
)
