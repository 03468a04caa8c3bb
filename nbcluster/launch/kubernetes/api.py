"""One namespace of a Kubernetes cluster, through kr8s."""

import asyncio
import json
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

import httpx
import kr8s
import kr8s.asyncio
import yaml
from distributed.utils import LoopRunner

from nbcluster.client.dask_client import on_its_loop
from nbcluster.launch.kubernetes.manifests import Manifest
from nbcluster.launch.launcher import UnreachableError
from nbcluster.protocol.errors import ClusterError

T = TypeVar("T")

CALL_SECONDS = 30
VERSIONS = {
    "Pod": "v1",
    "Secret": "v1",
    "Event": "v1",
    "Deployment": "apps/v1",
    "Job": "batch/v1",
    "DaskCluster": "kubernetes.dask.org/v1",
    "DaskWorkerGroup": "kubernetes.dask.org/v1",
}
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_FIXES = {
    401: "Log in again, until `kubectl get pods` works on this machine.",
    403: "Check --namespace, or ask for the Role on the manual's page on Kubernetes.",
}


class RefusedError(ClusterError):
    """The API server answered no."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Namespace:
    def __init__(self, context: str | None, name: str | None) -> None:
        self._runner = LoopRunner(asynchronous=False)
        self._runner.start()
        # A renewal of the token would fail the other calls under way.
        self._turn = asyncio.Lock()
        try:
            self.run(self._log_in(context, name))
        except BaseException:
            self._runner.stop()
            raise

    def create(self, manifest: Manifest) -> Manifest:
        return self._call("POST", manifest["kind"], content=json.dumps(manifest))

    def find(self, kind: str, **selectors: str) -> list[Manifest]:
        found: list[Manifest] = self._call("GET", kind, params=selectors)["items"]
        return found

    def patch(self, kind: str, name: str, changes: Manifest) -> None:
        headers = {"Content-Type": "application/merge-patch+json"}
        self._call("PATCH", kind, name, content=json.dumps(changes), headers=headers)

    def delete(self, kind: str, name: str, propagation: str = "Background") -> None:
        try:
            self._call("DELETE", kind, name, params={"propagationPolicy": propagation})
        except RefusedError as error:
            if error.status != 404:
                raise

    def check_tunnel_allowed(self) -> None:
        """Through a tunnel, a refusal would look like a scheduler that does not answer."""
        wish = {"verb": "get", "resource": "pods", "subresource": "portforward"}
        review = {"spec": {"resourceAttributes": wish | {"namespace": self.name}}}
        asking = self.request(
            "POST", "authorization.k8s.io/v1", url="selfsubjectaccessreviews", json=review
        )
        if not self.run(asking)["status"]["allowed"]:
            raise ClusterError(f"You may not use pods/portforward in {self.name}. {_FIXES[403]}")

    def close(self) -> None:
        self.run(hang_up(self.api))
        self._runner.stop()

    async def _log_in(self, context: str | None, name: str | None) -> None:
        try:
            found = await new_client(context).auth
            # Naming the context keeps each later login on this cluster, whatever
            # `kubectl config use-context` has done since.
            self.context = found.active_context or None
            self.api = new_client(self.context)
            await self.api.auth
        except Exception as error:
            # YAML's errors quote the file, which holds credentials.
            cause = "its config file is not YAML" if isinstance(error, yaml.YAMLError) else error
            raise ClusterError(
                f"Cannot log in to Kubernetes: {cause}. Make `kubectl get pods` work on this "
                "machine; `kubectl config get-contexts` lists what --context may be."
            ) from None
        # kr8s would take the current context's namespace for any context, and in a Pod none.
        if self.context:
            own = found.kubeconfig.get_context(self.context).get("namespace")
        else:
            own = await asyncio.to_thread(_POD_NAMESPACE.read_text)
        self.name: str = name or own or "default"

    def _call(self, method: str, kind: str, name: str = "", **request: Any) -> Manifest:
        url = f"{kind.lower()}s/{name}".rstrip("/")
        return self.run(
            self.request(method, VERSIONS[kind], namespace=self.name, url=url, **request)
        )

    async def request(self, method: str, version: str, **request: Any) -> Manifest:
        server = self.api.auth.server
        try:
            async with self._turn, self.api.call_api(method, version, **request) as response:
                answer: Manifest = response.json()
                return answer
        except kr8s.ServerError as error:
            status = error.response.status_code if error.response else 500
            if status >= 500 or status == 429:
                raise UnreachableError(f"Kubernetes at {server} failed: {error}") from None
            message = f"Kubernetes refused: {error}. {_FIXES.get(status, '')}"
            raise RefusedError(message.strip(), status) from None
        except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
            raise UnreachableError(
                f"Kubernetes at {server} did not answer ({error or type(error).__name__}). Make "
                "`kubectl get pods` work on this machine."
            ) from None

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return on_its_loop(self._runner, asyncio.wait_for(work, CALL_SECONDS)).result()
        except TimeoutError:
            raise UnreachableError(f"Kubernetes did not answer within {CALL_SECONDS} s.") from None


def new_client(context: str | None) -> Any:
    # kr8s.asyncio.api() would hand out one client again and again.
    return kr8s.asyncio.Api(bypass_factory=True, context=context)


async def hang_up(api: Any) -> None:
    if session := api._session:  # noqa: SLF001 - kr8s has no public way to close a client
        await session.aclose()
