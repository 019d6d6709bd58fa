# Targets: cuda (the default), cpu, torch, load and train. Build from the repository's root.
FROM python:3.11-slim AS slim
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1

# This image has no C compiler, so the build compiles the scoring core with the ziglang package.
FROM slim AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-deps --wheel-dir /dist . && cp constraints.txt /dist/

# The other targets add to this one, and so share its layers.
FROM slim AS base
COPY --from=wheel /dist /dist
# The Redis client, for --state redis://, without the rest of the cluster extra, and the Kafka client.
RUN pip install --constraint /dist/constraints.txt /dist/*.whl redis confluent-kafka
# An install goes on without the scoring core, and an image must not.
RUN python -c "from coldrank.native.library import problem; exit(problem or 0)"
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home coldrank && install -d -o coldrank -g coldrank /bundle /trained /state /models
ENV COLDRANK_BUNDLE=/bundle COLDRANK_HOST=0.0.0.0 COLDRANK_PORT=8000
WORKDIR /home/coldrank

FROM base AS serve
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['COLDRANK_PORT']), timeout=4); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["coldrank"]
CMD ["serve"]

FROM base AS train
RUN pip install --constraint /dist/constraints.txt "$(echo /dist/*.whl)[train]"
COPY docker/demo-bundle.sh /opt/coldrank/
USER 10001
ENTRYPOINT ["coldrank"]

FROM base AS load
RUN pip install --constraint /dist/constraints.txt "$(echo /dist/*.whl)[load]"
COPY load_tests/locustfile.py /opt/coldrank/
USER 10001
ENTRYPOINT ["locust", "--locustfile", "/opt/coldrank/locustfile.py"]

FROM serve AS cpu
ENV COLDRANK_DEVICE=cpu
USER 10001

# In both GPU images, CUDA comes from NVIDIA's wheels and the driver from the host.
FROM serve AS torch
RUN pip install --constraint /dist/constraints.txt torch
ENV COLDRANK_DEVICE=cuda COLDRANK_ENGINE=torch NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM serve AS cuda
RUN pip install --constraint /dist/constraints.txt "$(echo /dist/*.whl)[cuda]"
ENV COLDRANK_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
