// E2B's JavaScript client, unmodified. test_e2b_templates.py runs this in an empty folder, with the
// E2B_* variables of its server.
import assert from 'node:assert/strict'
import { once } from 'node:events'
import { writeFileSync } from 'node:fs'
import { get } from 'node:http'
import { text } from 'node:stream/consumers'
import { test } from 'node:test'
import { ALL_TRAFFIC, CommandExitError, Sandbox, Template, TimeoutError, waitForFile } from 'e2b'

assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/)

async function create(t, ...args) {
  const box = await Sandbox.create(...args)
  t.after(() => box.kill())
  return box
}

test('commands and terminals', async (t) => {
  const box = await create(t, { envs: { A: 'é' } })
  assert.equal((await box.commands.run('echo $A $(whoami)')).stdout, 'é user\n')
  await assert.rejects(box.commands.run('exit 3'), (e) => e instanceof CommandExitError && e.exitCode === 3)
  await assert.rejects(box.commands.run('sleep 600', { timeoutMs: 300 }), TimeoutError)

  const cat = await box.commands.run('cat', { background: true, stdin: true })
  await box.commands.sendStdin(cat.pid, 'in')
  await box.commands.closeStdin(cat.pid)
  await cat.wait()
  assert.equal((await (await box.commands.connect(cat.pid)).wait()).stdout, 'in')

  let screen = ''
  const terminal = await box.pty.create({ cols: 80, rows: 24, onData: (data) => (screen += Buffer.from(data)) })
  await box.pty.resize(terminal.pid, { cols: 100, rows: 30 })
  await box.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(screen, /30 100/)
})

test('files, watches and signed URLs', async (t) => {
  const box = await create(t)
  await box.files.makeDir('d')
  const changed = Promise.withResolvers()
  const watch = await box.files.watchDir('d', changed.resolve)
  await box.files.write([{ path: 'd/a "b"', data: 'one' }, { path: 'd/e/empty', data: '' }])
  assert.equal((await changed.promise).name, 'a "b"')
  await watch.stop()
  assert.deepEqual((await box.files.list('d', { depth: 2 })).map((e) => e.name), ['a "b"', 'e', 'empty'])
  assert.equal(await box.files.read('d/e/empty'), '')

  const form = new FormData()
  form.append('file', new Blob(['two']), 'ignored')
  assert.equal((await fetch(await box.uploadUrl('d/up'), { method: 'POST', body: form })).status, 200)
  assert.equal(await (await fetch(await box.downloadUrl('d/up', { useSignatureExpiration: 600 }))).text(), 'two')
})

test('listing, timeouts, pause, fork, snapshots, network and metrics', async (t) => {
  const box = await create(t, { metadata: { client: 'j s' }, allowInternetAccess: false })
  await box.files.write('state', 'kept')
  await box.setTimeout(3_600_000)
  assert.ok((await box.getInfo()).endAt - Date.now() > 3_000_000)
  await box.updateNetwork({ denyOut: [ALL_TRAFFIC], allowOut: ['mirror.test'] })
  assert.deepEqual((await box.getInfo()).network.allowOut, ['mirror.test'])
  assert.equal((await box.getMetrics())[0].memTotal, 1 << 30)

  await box.pause()
  const paused = await Sandbox.list({ query: { metadata: { client: 'j s' }, state: ['paused'] } }).nextItems()
  assert.deepEqual(paused.map((s) => s.sandboxId), [box.sandboxId])
  await box.connect()

  const [fork] = await box.fork()
  t.after(() => fork.kill())
  const { snapshotId } = await box.createSnapshot()
  for (const copy of [fork, await create(t, snapshotId)]) assert.equal(await copy.files.read('state'), 'kept')
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true)
})

test('a template whose start command serves a port', async (t) => {
  writeFileSync('page', 'served')
  const serve = 'python3 -c "import http.server as h; s = h.HTTPServer((\'\', 8000), h.SimpleHTTPRequestHandler); open(\'/tmp/up\', \'w\'); s.serve_forever()"'
  const template = Template({ fileContextPath: process.cwd() })
    .fromImage('base')
    .setWorkdir('/srv/site')
    .copy('page', '.')
    .runCmd('echo -n ! >> page')
    .setStartCmd(serve, waitForFile('/tmp/up'))
  await Template.build(template, 'js-site')
  const box = await create(t, 'js-site')
  const [reply] = await once(get(`${process.env.E2B_SANDBOX_URL}/page`, { headers: { host: box.getHost(8000) } }), 'response')
  assert.equal(await text(reply), 'served!')
})
