ARG BASE=docker.io/library/python:3.14-slim-bookworm

FROM ${BASE} AS build
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --quiet uv && /opt/uv/bin/uv venv --python python3 /opt/rollfleet
WORKDIR /source
COPY . .
RUN /opt/uv/bin/uv pip install --python /opt/rollfleet --no-cache --compile-bytecode \
    --constraints requirements/dev.txt ".[operator]"

FROM ${BASE}
COPY --from=build /opt/rollfleet /opt/rollfleet
ENV PATH=/opt/rollfleet/bin:$PATH PYTHONUNBUFFERED=1
USER 1000:1000
CMD ["python", "-m", "rollfleet_operator"]
