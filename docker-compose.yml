# Written by `difffl compose`. Put changes of your own in an override file. docs/reference/containers.md explains it.
x-keeper: &keeper
  image: difffl-${COMPOSE_PROJECT_NAME}
  pull_policy: never
  entrypoint: [python, -m, difffl.launcher.compose.services]
  init: true
  cap_drop: [ALL]
  security_opt: ['no-new-privileges:true']
  stop_grace_period: 120s
  user: 0:0
  cap_add: [CHOWN, DAC_OVERRIDE]
  network_mode: none
  working_dir: /site
x-node: &node
  image: difffl-${COMPOSE_PROJECT_NAME}
  pull_policy: never
  entrypoint: [python, -m, difffl.launcher.compose.services]
  init: true
  cap_drop: [ALL]
  security_opt: ['no-new-privileges:true']
  stop_grace_period: 120s
  user: ${DIFFFL_UID:-1000}:${DIFFFL_UID:-1000}
  restart: on-failure:3
  depends_on: [report]
services:
  setup:
    <<: *keeper
    build:
      context: .
      args: [DIFFFL_BASE_IMAGE, DIFFFL_TORCH_INDEX, DIFFFL_PACKAGE_INDEX]
    pull_policy: build
    command: [setup, ./topologies/fig1.json, --out, 'runs/${DIFFFL_RUN:-fig1-compose}', --uid, '${DIFFFL_UID:-1000}']
    volumes:
    - {type: bind, source: ./topologies, target: /site/topologies, bind: {create_host_path: false}, read_only: true}
    - {type: bind, source: ./runs, target: /site/runs, bind: {create_host_path: true}}
    - {type: volume, source: control, target: /control}
    - node-1-key:/keys/node-1
    - node-2-key:/keys/node-2
    - node-3-key:/keys/node-3
    - node-4-key:/keys/node-4
    - node-5-key:/keys/node-5
    - node-6-key:/keys/node-6
    - node-7-key:/keys/node-7
    - node-8-key:/keys/node-8
    - node-9-key:/keys/node-9
    - node-10-key:/keys/node-10
    - node-11-key:/keys/node-11
    - node-12-key:/keys/node-12
    - node-13-key:/keys/node-13
    - node-14-key:/keys/node-14
    - node-15-key:/keys/node-15
    - node-16-key:/keys/node-16
    - node-17-key:/keys/node-17
    - node-18-key:/keys/node-18
    - node-19-key:/keys/node-19
    - node-20-key:/keys/node-20
  report:
    <<: *keeper
    depends_on:
      setup:
        condition: service_completed_successfully
    command: [report, ./topologies/fig1.json, --out, 'runs/${DIFFFL_RUN:-fig1-compose}']
    volumes:
    - {type: bind, source: ./topologies, target: /site/topologies, bind: {create_host_path: false}, read_only: true}
    - {type: bind, source: ./runs, target: /site/runs, bind: {create_host_path: true}}
    - {type: volume, source: control, target: /control}
  node-1:
    <<: *node
    command: [node, --id=1]
    volumes:
    - control:/control:ro
    - node-1-key:/keys/node-1:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/1', target: /out/nodes/1, bind: {create_host_path: true}}
  node-2:
    <<: *node
    command: [node, --id=2]
    volumes:
    - control:/control:ro
    - node-2-key:/keys/node-2:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/2', target: /out/nodes/2, bind: {create_host_path: true}}
  node-3:
    <<: *node
    command: [node, --id=3]
    volumes:
    - control:/control:ro
    - node-3-key:/keys/node-3:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/3', target: /out/nodes/3, bind: {create_host_path: true}}
  node-4:
    <<: *node
    command: [node, --id=4]
    volumes:
    - control:/control:ro
    - node-4-key:/keys/node-4:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/4', target: /out/nodes/4, bind: {create_host_path: true}}
  node-5:
    <<: *node
    command: [node, --id=5]
    volumes:
    - control:/control:ro
    - node-5-key:/keys/node-5:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/5', target: /out/nodes/5, bind: {create_host_path: true}}
  node-6:
    <<: *node
    command: [node, --id=6]
    volumes:
    - control:/control:ro
    - node-6-key:/keys/node-6:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/6', target: /out/nodes/6, bind: {create_host_path: true}}
  node-7:
    <<: *node
    command: [node, --id=7]
    volumes:
    - control:/control:ro
    - node-7-key:/keys/node-7:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/7', target: /out/nodes/7, bind: {create_host_path: true}}
  node-8:
    <<: *node
    command: [node, --id=8]
    volumes:
    - control:/control:ro
    - node-8-key:/keys/node-8:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/8', target: /out/nodes/8, bind: {create_host_path: true}}
  node-9:
    <<: *node
    command: [node, --id=9]
    volumes:
    - control:/control:ro
    - node-9-key:/keys/node-9:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/9', target: /out/nodes/9, bind: {create_host_path: true}}
  node-10:
    <<: *node
    command: [node, --id=10]
    volumes:
    - control:/control:ro
    - node-10-key:/keys/node-10:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/10', target: /out/nodes/10, bind: {create_host_path: true}}
  node-11:
    <<: *node
    command: [node, --id=11]
    volumes:
    - control:/control:ro
    - node-11-key:/keys/node-11:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/11', target: /out/nodes/11, bind: {create_host_path: true}}
  node-12:
    <<: *node
    command: [node, --id=12]
    volumes:
    - control:/control:ro
    - node-12-key:/keys/node-12:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/12', target: /out/nodes/12, bind: {create_host_path: true}}
  node-13:
    <<: *node
    command: [node, --id=13]
    volumes:
    - control:/control:ro
    - node-13-key:/keys/node-13:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/13', target: /out/nodes/13, bind: {create_host_path: true}}
  node-14:
    <<: *node
    command: [node, --id=14]
    volumes:
    - control:/control:ro
    - node-14-key:/keys/node-14:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/14', target: /out/nodes/14, bind: {create_host_path: true}}
  node-15:
    <<: *node
    command: [node, --id=15]
    volumes:
    - control:/control:ro
    - node-15-key:/keys/node-15:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/15', target: /out/nodes/15, bind: {create_host_path: true}}
  node-16:
    <<: *node
    command: [node, --id=16]
    volumes:
    - control:/control:ro
    - node-16-key:/keys/node-16:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/16', target: /out/nodes/16, bind: {create_host_path: true}}
  node-17:
    <<: *node
    command: [node, --id=17]
    volumes:
    - control:/control:ro
    - node-17-key:/keys/node-17:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/17', target: /out/nodes/17, bind: {create_host_path: true}}
  node-18:
    <<: *node
    command: [node, --id=18]
    volumes:
    - control:/control:ro
    - node-18-key:/keys/node-18:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/18', target: /out/nodes/18, bind: {create_host_path: true}}
  node-19:
    <<: *node
    command: [node, --id=19]
    volumes:
    - control:/control:ro
    - node-19-key:/keys/node-19:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/19', target: /out/nodes/19, bind: {create_host_path: true}}
  node-20:
    <<: *node
    command: [node, --id=20]
    volumes:
    - control:/control:ro
    - node-20-key:/keys/node-20:ro
    - {type: bind, source: './runs/${DIFFFL_RUN:-fig1-compose}/nodes/20', target: /out/nodes/20, bind: {create_host_path: true}}
networks:
  default:
    internal: true
volumes:
  control: {}
  node-1-key: {}
  node-2-key: {}
  node-3-key: {}
  node-4-key: {}
  node-5-key: {}
  node-6-key: {}
  node-7-key: {}
  node-8-key: {}
  node-9-key: {}
  node-10-key: {}
  node-11-key: {}
  node-12-key: {}
  node-13-key: {}
  node-14-key: {}
  node-15-key: {}
  node-16-key: {}
  node-17-key: {}
  node-18-key: {}
  node-19-key: {}
  node-20-key: {}
